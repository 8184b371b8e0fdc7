from tests.support.demo import make_demo

__all__ = ["make_demo"]
