# Build from the root of the repository:
#
#   docker build -f deploy/Dockerfile -t couchflow .
#   docker run -d --name couchflow --stop-timeout 40 -v couchflow:/data -p 127.0.0.1:8080:8080 -e COUCHFLOW_API_TOKEN couchflow
#   docker exec couchflow couchflow status
#
# Every command finds /data/couchflow.jsonc or /data/couchflow.json. Without either, jobs are made in the dashboard.
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/couchflow ./cmd/couchflow
RUN mkdir -p /empty/data /empty/tmp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/couchflow /usr/local/bin/couchflow
COPY --from=build --chown=65532:65532 /empty/ /
ENV PATH=/usr/local/bin
USER 65532:65532
WORKDIR /data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["couchflow"]
CMD ["run", "--listen", ":8080"]
