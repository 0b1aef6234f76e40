version: "2"
run:
  build-tags: [e2e, record]
  timeout: 20m
linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - errorlint
    - forbidigo
    - gosec
    - misspell
    - nilnil
    - noctx
    - nolintlint
    - revive
    - unconvert
    - usetesting
  settings:
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^testing\.\w+\.Skip(f|Now)?$
          msg: A skipped test looks like one that passed. Fail instead, or use a build constraint.
    gosec:
      config:
        # Directories hold public certificates beside keys that have their own mode.
        G301: "0755"
      excludes:
        # These flag every path, program and address that is not a constant. Here they come from the operator.
        - G204
        - G304
        - G702
        - G703
        - G704
        # Jitter needs no secrecy.
        - G404
        # It takes any name with "token" or "secret" in it for one.
        - G101
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: strict
    rules:
      # Tests make weak keys and open files on purpose.
      - path: (_test\.go|^test/)
        linters: [gosec]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/kubeletca/kubelet-ca]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
