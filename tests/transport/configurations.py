"""SSH set-ups, and who logs in where under each. `{names}` are filled in by test_agreement.py."""

from dataclasses import dataclass, field

from clusterconsole.backends.transport.target import Step


@dataclass(frozen=True)
class Case:
    # Lines that go before the lab's own config, and so win over it.
    config: str = ""
    # The node's number, with what SetEnv or the agent adds, or the step that fails.
    outcome: str | Step = "1"
    host: str = "node0001"
    user: str | None = None
    options: tuple[str, ...] = ()
    pdsh: str | None = None
    known_hosts: str = "{known1} {host_key}\n{known2} {host_key}\n{known3} {host_key}\n"
    hashed: bool = False
    key: str = "{keys}/good"
    # The keys that the agent holds.
    agent: tuple[str, ...] = ()
    # The user's answer to every question.
    answer: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    transport: str = "asyncssh"
    # Whether node0001 is added to known_hosts.
    learns: bool = False


ASKS = "BatchMode no\n"
AGENT = "IdentityAgent {agent}\n"
CHANGED = "{known1} {other_key}\n"
JUMP = "Host node0001\nProxyJump "

CASES = {
    "plain": Case(),
    "alias": Case("Host gpu\nHostName {address2}", "2", host="gpu"),
    "alias with %h": Case("Host 3\nHostName 127.0.2.%h", "3", host="3"),
    "first value wins": Case("Host node*\nHostName {address3}", "3"),
    "negated pattern": Case("Host node* !node0001\nHostName {address3}"),
    "equals sign and comment": Case("Host node0001 # the first\n  hostname={address2} # really", "2"),
    "include in sorted order": Case(
        "Include {here}/*.conf", "2", files={"b.conf": "HostName {address3}", "a.conf": "HostName {address2}"}
    ),
    "include under another host": Case("Host other\nInclude {here}/a.conf", files={"a.conf": "HostName {address2}"}),
    "match originalhost": Case("Match originalhost node0001\nHostName {address2}", "2"),
    "match exec with %h": Case('Match exec "test %h != node0002"\nHostName {address3}', "3"),
    "match final": Case("Match final host {address1}\nSetEnv MARK=final", "1 final"),
    "match user": Case("Match user {me}\nSetEnv MARK=mine", "1 mine", user="{me}"),
    "bad keyword": Case("Nonsense yes", Step.CONFIG),
    "other user": Case("User nobody", Step.LOGIN),
    "user of the host wins": Case("User nobody", user="{me}"),
    "closed port": Case("Port {closed_port}", Step.ROUTE),
    "-o wins": Case("User nobody", options=("User={me}",)),
    "pdsh's variable wins": Case("Port {closed_port}", options=("Port={closed_port}",), pdsh="-p {port}"),
    "pdsh's key": Case(key="{keys}/bad", pdsh="-i {keys}/good"),
    "pdsh's -vv": Case(pdsh="-vv -o SetEnv=MARK=loud", outcome="1 loud", transport="ssh"),
    "SendEnv": Case("SendEnv MAR?", "1 sent"),
    "a forwarding does not get in the way": Case("RemoteForward {closed_port} 127.0.0.1:{closed_port}"),
    "wrong key": Case(key="{keys}/bad", outcome=Step.LOGIN),
    "second key": Case("IdentityFile {keys}/bad\nIdentityFile {keys}/missing"),
    "key named by %h": Case(key="{keys}/for-%h"),
    "key that others can read": Case(key="{keys}/open", outcome=Step.LOGIN),
    "RSA key": Case(key="{keys}/rsa"),
    "RSA key too short": Case("RequiredRSASize 3072", Step.LOGIN, key="{keys}/rsa"),
    "key type not accepted": Case("PubkeyAcceptedAlgorithms rsa-sha2-512", Step.LOGIN),
    "no public keys": Case("PubkeyAuthentication no", Step.LOGIN),
    "only passwords preferred": Case("PreferredAuthentications password", Step.LOGIN),
    "encrypted key": Case(ASKS, key="{keys}/locked", answer="open sesame"),
    "encrypted key, wrong passphrase": Case(ASKS, Step.LOGIN, key="{keys}/locked", answer="no idea"),
    "encrypted key in batch mode": Case(key="{keys}/locked", outcome=Step.LOGIN, answer="open sesame"),
    "certificate beside the key": Case(key="{keys}/certified"),
    "RSA certificate": Case(key="{keys}/certified-rsa"),
    "CertificateFile": Case("CertificateFile {keys}/elsewhere-cert.pub", key="{keys}/bad"),
    "expired certificate": Case(key="{keys}/expired", outcome=Step.LOGIN),
    "agent": Case(AGENT + "IdentitiesOnly no", key="{keys}/bad", agent=("rsa",)),
    "agent by variable": Case("IdentityAgent $MY_AGENT\nIdentitiesOnly no", key="none", agent=("good",)),
    "agent with IdentitiesOnly": Case(AGENT, Step.LOGIN, key="{keys}/bad", agent=("good",)),
    "agent's key picked by its .pub": Case(AGENT, key="{keys}/good.pub", agent=("good",)),
    "agent's certificate": Case(AGENT + "IdentitiesOnly no", key="none", agent=("certified",)),
    "agent that is gone": Case("IdentityAgent {here}/gone"),
    "forwarded agent": Case(AGENT + "ForwardAgent yes", "1 agent", agent=("good",)),
    "hashed known_hosts": Case(hashed=True),
    "hashed, with a less liked type": Case(known_hosts="{known2} {host_key}\n{known1} {rsa_host_key}\n", hashed=True),
    "wildcard and junk in known_hosts": Case(known_hosts="junk\n\n# note\nx y z\n[127.0.2.*]:{port} {host_key} note"),
    "negated known host": Case(known_hosts="[127.*]:{port},!{known1} {host_key}\n", outcome=Step.HOST_KEY),
    "known without the port": Case(known_hosts="{address1} {host_key}\n"),
    "HostKeyAlias": Case("HostKeyAlias fleet", known_hosts="fleet {host_key}\n"),
    "global known_hosts": Case(
        "GlobalKnownHostsFile {here}/global", known_hosts="", files={"global": "{known1} {host_key}"}
    ),
    "known_hosts named by %h": Case(
        'UserKnownHostsFile {here}/missing "{here}/a b/%h"', files={"a b/{address1}": "{known1} {host_key}"}
    ),
    "unknown, strict": Case(ASKS, Step.HOST_KEY, known_hosts="", answer="yes"),
    "unknown, ask, yes": Case(ASKS + "StrictHostKeyChecking ask", known_hosts="", answer="yes", learns=True),
    "unknown, ask, no": Case(ASKS + "StrictHostKeyChecking ask", Step.HOST_KEY, known_hosts="", answer="no"),
    "unknown, ask, batch mode": Case("StrictHostKeyChecking ask", Step.HOST_KEY, known_hosts="", answer="yes"),
    "unknown, accept-new": Case("StrictHostKeyChecking accept-new", known_hosts="", learns=True),
    "unknown, off, hashing": Case("StrictHostKeyChecking off\nHashKnownHosts yes", known_hosts="", learns=True),
    "unknown, no, /dev/null": Case("StrictHostKeyChecking no\nUserKnownHostsFile /dev/null"),
    "no known_hosts, strict": Case("UserKnownHostsFile none", Step.HOST_KEY),
    "no known_hosts, accept-new": Case("UserKnownHostsFile none\nStrictHostKeyChecking accept-new", Step.HOST_KEY),
    "changed, strict": Case(known_hosts=CHANGED, outcome=Step.HOST_KEY),
    "changed, hashed, accept-new": Case(
        "StrictHostKeyChecking accept-new", Step.HOST_KEY, known_hosts=CHANGED, hashed=True
    ),
    "changed, ask": Case(ASKS + "StrictHostKeyChecking ask", Step.HOST_KEY, known_hosts=CHANGED, answer="yes"),
    "changed, no: no agent goes there": Case(
        AGENT + "ForwardAgent yes\nStrictHostKeyChecking no", known_hosts=CHANGED, agent=("good",)
    ),
    "revoked": Case(known_hosts="{known1} {host_key}\n@revoked * {host_key}\n", outcome=Step.HOST_KEY),
    "CheckHostIP": Case("CheckHostIP yes"),
    "host certificate": Case(known_hosts="@cert-authority [127.*]:{port} {authority}\n"),
    "host certificate for another name": Case(
        known_hosts="@cert-authority * {authority}\n", host="node0002", outcome=Step.HOST_KEY
    ),
    "wrong certificate, known key": Case(
        known_hosts="@cert-authority * {authority}\n{known2} {host_key}\n", host="node0002", outcome="2"
    ),
    "host key type not allowed": Case("HostKeyAlgorithms rsa-sha2-512", Step.HOST_KEY),
    "one cipher, compressed": Case("Ciphers aes192-ctr\nMACs hmac-sha2-512\nCompression yes"),
    "no common key exchange": Case("KexAlgorithms ecdh-sha2-nistp384", Step.ROUTE, transport="ssh"),
    "group exchange only": Case("KexAlgorithms diffie-hellman-group-exchange-sha256", transport="ssh"),
    "RevokedHostKeys": Case(
        "RevokedHostKeys {here}/revoked", Step.HOST_KEY, files={"revoked": "{host_key}"}, transport="ssh"
    ),
    "KnownHostsCommand": Case(
        "KnownHostsCommand /bin/cat {here}/list", known_hosts="", files={"list": "{known1} {host_key}"}, transport="ssh"
    ),
    "GSSAPI without a ticket": Case("GSSAPIAuthentication yes"),
    "ControlPath with no master": Case("ControlPath {here}/%h"),
    "ProxyJump": Case(JUMP + "node0002"),
    "two jumps": Case(JUMP + "node0003,{me}@{address2}:{port}"),
    "jump host's own jump": Case(JUMP + "node0002\nHost node0002\nProxyJump node0003"),
    "jump host refuses": Case(JUMP + "nobody@node0002", Step.LOGIN),
    "jump host unknown": Case(JUMP + "node0002", Step.HOST_KEY, known_hosts="{known1} {host_key}\n"),
    "closed port behind a jump host": Case(JUMP + "node0002\nPort {closed_port}", Step.ROUTE),
    "ProxyCommand with shell syntax": Case(
        "Host node0001\nProxyCommand sh -c 'echo noise >&2; exec ssh -F {here}/config -W %h:%p node0002' 2>&2"
    ),
    "ProxyCommand that fails": Case("ProxyCommand false", Step.ROUTE),
}
