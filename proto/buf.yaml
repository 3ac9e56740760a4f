# The public API. The files beside this one are internal.
version: v2
modules:
  - path: .
    includes: [crossfeed]
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
