# Naive's low rate for the later tasks is tuned for Naive alone.
extends: _protocol.yaml
