version: 2
project_name: couchflow

builds:
  - main: ./cmd/couchflow
    env: [CGO_ENABLED=0]
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags:
      - -s -w -X main.version={{ .Tag }} -X main.commit={{ .FullCommit }} -X main.date={{ .CommitDate }}
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files: [LICENSE, README.md, CHANGELOG.md, deploy/couchflow.service]

checksum:
  name_template: checksums.txt

# CHANGELOG.md has the notes, so a person completes the draft.
changelog:
  disable: true
release:
  draft: true
