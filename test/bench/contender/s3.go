package main

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/couchflow/couchflow/internal/testutil/testserver"
)

// These are the concurrency of the object sink, and of a pipeline's attachment stage.
const objectsAtOnce, filesAtOnce = 32, 16

// sdk neither hashes nor buffers a body, so a download can be piped into it.
func (c *runner) sdk() *s3.Client {
	return s3.New(s3.Options{
		Region: "us-east-1", BaseEndpoint: &c.Destination, UsePathStyle: true, HTTPClient: newClient(),
		Credentials:                credentials.NewStaticCredentialsProvider(testserver.MinIOKey, testserver.MinIOSecret, ""),
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired,
	}, s3.WithAPIOptions(v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware))
}

func (c *runner) puts(ctx context.Context) error {
	sdk := c.sdk()
	return c.eachRowConcurrently(ctx, objectsAtOnce, func(ctx context.Context, r row) error {
		_, err := sdk.PutObject(ctx, &s3.PutObjectInput{Bucket: &c.Bucket, Key: new("documents/" + r.ID + ".json"), Body: bytes.NewReader(r.Doc)})
		return err
	})
}

func (c *runner) pipes(ctx context.Context) error {
	sdk, client := c.sdk(), newClient()
	return c.eachRowConcurrently(ctx, filesAtOnce, func(ctx context.Context, r row) error {
		var doc struct {
			Attachments map[string]struct{ Length int64 } `json:"_attachments"`
		}
		if err := json.Unmarshal(r.Doc, &doc); err != nil {
			return err
		}
		for name, stub := range doc.Attachments {
			path := "/" + r.ID + "/" + name
			err := get(ctx, client, c.Source+path, func(resp *http.Response) error {
				_, err := sdk.PutObject(ctx, &s3.PutObjectInput{Bucket: &c.Bucket, Key: new("attachments" + path), Body: resp.Body, ContentLength: &stub.Length})
				return err
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}
