version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - forbidigo
    - gochecknoinits
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - rowserrcheck
    - unconvert
    - usetesting
  settings:
    depguard:
      rules:
        # Imports point one way, so that a program links only the drivers it names.
        root:
          list-mode: strict
          files: ["${config-path}/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/couchflow/couchflow/internal/
            - github.com/couchflow/couchflow/metrics$
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/trace
        fakes:
          list-mode: lax
          files: ["!${config-path}/test/**"]
          deny:
            - {pkg: github.com/chromedp/, desc: "only the module in test/ may require it"}
            - {pkg: github.com/fsouza/fake-gcs-server, desc: "only the module in test/ may require it"}
            - {pkg: github.com/twmb/franz-go/pkg/kfake, desc: "only the module in test/ may require it"}
        drivers:
          list-mode: lax
          files: ["!$test", "!**/examples/**", "!**/internal/testutil/**", "!${config-path}/test/**", "!**/jobs/**", "!${config-path}/cmd/**"]
          deny:
            - {pkg: github.com/couchflow/couchflow/jobs, desc: jobs is built on all the rest}
            - {pkg: github.com/couchflow/couchflow/source/, desc: drivers do not import each other}
            - {pkg: github.com/couchflow/couchflow/sink/, desc: drivers do not import each other}
            - {pkg: github.com/couchflow/couchflow/blob/, desc: drivers do not import each other}
            - {pkg: github.com/couchflow/couchflow/checkpoint, desc: drivers do not import each other}
            - {pkg: github.com/couchflow/couchflow/dlq, desc: drivers do not import each other}
        library:
          list-mode: lax
          files: ["!$test", "!**/examples/**", "!${config-path}/cmd/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/couchflow/couchflow/internal/testutil, desc: only for tests}
            - {pkg: github.com/stretchr/testify, desc: only for tests}
            - {pkg: os/signal, desc: signals belong to the program}
        exporters:
          list-mode: lax
          files: ["!$test", "!**/examples/**", "!**/internal/testutil/**", "!${config-path}/test/**", "!${config-path}/jobs/worker/**"]
          deny:
            - {pkg: github.com/prometheus, desc: the program chooses the exporter}
            - {pkg: go.opentelemetry.io/otel/sdk, desc: the library uses only the API}
            - {pkg: go.opentelemetry.io/otel/exporters, desc: the library uses only the API}
        jobs:
          list-mode: lax
          files: ["${config-path}/jobs/*.go", "**/jobs/internal/**", "${config-path}/jobs/driver/*.go", "!$test"]
          allow:
            - github.com/couchflow/couchflow/sink/object$
          deny:
            - {pkg: github.com/couchflow/couchflow/sink/, desc: jobs is handed its drivers}
            - {pkg: github.com/couchflow/couchflow/blob/, desc: jobs is handed its drivers}
            - {pkg: github.com/couchflow/couchflow/jobs/driver/, desc: jobs is handed its drivers}
        postgres:
          list-mode: lax
          files: ["!$test", "!**/sink/postgres/**", "!**/examples/embedded/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/jackc/pgx, desc: only sink/postgres links pgx}
        mysql:
          list-mode: lax
          files: ["!$test", "!**/sink/mysql/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/go-sql-driver/mysql, desc: only sink/mysql links that driver}
        oracle:
          list-mode: lax
          files: ["!$test", "!**/sink/oracle/**"]
          deny:
            - {pkg: github.com/sijms/go-ora, desc: only sink/oracle links go-ora}
        aws:
          list-mode: lax
          files: ["!$test", "!**/blob/s3blob/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/aws/, desc: only blob/s3blob links the AWS SDK}
        google:
          list-mode: lax
          files: ["!$test", "!**/blob/gcsblob/**"]
          deny:
            - {pkg: cloud.google.com/, desc: only blob/gcsblob links the Google SDK}
            - {pkg: google.golang.org/api, desc: only blob/gcsblob links the Google SDK}
        azure:
          list-mode: lax
          files: ["!$test", "!**/blob/azureblob/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/Azure/, desc: only blob/azureblob links the Azure SDK}
        kafka:
          list-mode: lax
          files: ["!$test", "!**/kafka/**", "!**/internal/protocol/kafkakit/**", "!**/internal/testutil/**", "!${config-path}/test/**"]
          deny:
            - {pkg: github.com/twmb/, desc: only the Kafka sink and source link franz-go}
        sqlite:
          list-mode: lax
          files: ["!$test", "!**/sink/sqlite/**"]
          deny:
            - {pkg: modernc.org/sqlite, desc: only sink/sqlite links SQLite}
    forbidigo:
      forbid:
        - pattern: ^(fmt\.Print.*|print|println|log\.(Print|Fatal).*|slog\.(Default|Debug|Info|Warn|Error))$
          msg: the library has no output of its own
        - pattern: ^time\.Sleep$
          msg: wait on a condition; on a fake clock, receive from time.After
    staticcheck:
      # Errors about a Config begin with the name of its field.
      checks: [all, -ST1005]
  exclusions:
    rules:
      - path: (^examples/|(example|readme)_test\.go$)
        linters: [forbidigo]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gci]
  settings:
    gci:
      sections: [standard, default, prefix(github.com/couchflow/couchflow)]
