# Build from the root of the repository:
#
#   docker build -f examples/worker/Dockerfile -t couchflow .
#   docker run -v couchflow:/data -p 8080:8080 -e COUCHFLOW_API_TOKEN couchflow
#
# To run a config, mount it in /data and add -config /data/config.json.
# Allow 30 seconds for stopping, so that the jobs can drain.
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/worker ./examples/worker && mkdir /out/data /out/tmp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65532:65532 /out/ /
USER 65532:65532
WORKDIR /data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["/worker", "-listen", ":8080"]
