lr: 1
password: REDACTED
