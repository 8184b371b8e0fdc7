format: 1
theme: colour-blind
setting: ''
