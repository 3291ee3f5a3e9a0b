version: "2"

linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, misspell, modernize, nolintlint, revive, rowserrcheck, unconvert, unparam]
  settings:
    errcheck:
      # Deferred after Begin, and a no-op after Commit.
      exclude-functions: ["(*database/sql.Tx).Rollback", "(*example.com/millrace/internal/postgres.Tx).Rollback"]
  exclusions:
    presets: [std-error-handling] # Close, and printing

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
