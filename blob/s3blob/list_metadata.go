package s3blob

import (
	"bytes"
	"context"
	"encoding/xml"
	"io"
	"iter"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// ListWithMetadata implements [blob.MetadataLister]. Amazon S3 lists no metadata, so the store asks
// for it only at an endpoint that you have set. MinIO gives it for the objects that the account may read.
func (s *Store) ListWithMetadata(ctx context.Context, prefix string) iter.Seq2[blob.Entry, error] {
	return s.list(ctx, prefix, nextPageWithMetadata)
}

// nextPageWithMetadata falls back to a plain page if the server cannot give one with metadata.
func nextPageWithMetadata(ctx context.Context, pages *s3.ListObjectsV2Paginator) ([]blob.Entry, error) {
	var listed listedMetadata
	page, err := pages.NextPage(ctx, listed.request)
	if err != nil {
		err = classify(ctx, err)
		switch blobkit.ReasonOf(err) {
		case blob.ReasonClientError, blob.ReasonAccessDenied, blob.ReasonServerError:
			return nextPage(ctx, pages)
		default:
			return nil, err
		}
	}
	metadata := listed.byKey()
	entries := make([]blob.Entry, len(page.Contents))
	for i, object := range page.Contents {
		entries[i] = entryOf(object, page.EncodingType)
		entries[i].Metadata = metadata[aws.ToString(object.Key)]
	}
	return entries, nil
}

// listedMetadata is the part of a page that MinIO adds for the parameter "metadata", and that the
// SDK does not decode.
type listedMetadata struct {
	// XMLName makes any other reply an error. The SDK would take it for an empty page.
	XMLName  xml.Name `xml:"ListBucketResult"`
	Contents []struct {
		Key          string
		UserMetadata struct {
			Headers []struct {
				XMLName xml.Name
				Value   string `xml:",chardata"`
			} `xml:",any"`
		}
	}
}

// request is an option of the SDK. It asks for the metadata, and decodes the reply into l.
func (l *listedMetadata) request(o *s3.Options) {
	if o.BaseEndpoint == nil {
		return
	}
	o.APIOptions = append(o.APIOptions, func(stack *middleware.Stack) error {
		if err := stack.Build.Add(middleware.BuildMiddlewareFunc("AskForMetadata", askForMetadata), middleware.After); err != nil {
			return err
		}
		return stack.Deserialize.Add(middleware.DeserializeMiddlewareFunc("DecodeMetadata", l.decode), middleware.After)
	})
}

func askForMetadata(ctx context.Context, in middleware.BuildInput, next middleware.BuildHandler) (middleware.BuildOutput, middleware.Metadata, error) {
	if req, ok := in.Request.(*smithyhttp.Request); ok {
		req.URL.RawQuery += "&metadata=true"
	}
	return next.HandleBuild(ctx, in)
}

// decode leaves the reply for the SDK to read again.
func (l *listedMetadata) decode(
	ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler,
) (middleware.DeserializeOutput, middleware.Metadata, error) {
	out, details, err := next.HandleDeserialize(ctx, in)
	resp, ok := out.RawResponse.(*smithyhttp.Response)
	if err != nil || !ok || resp.StatusCode/100 != 2 {
		return out, details, err
	}
	text, err := io.ReadAll(resp.Body)
	_ = resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(text))
	if err != nil {
		return out, details, err
	}
	return out, details, xml.Unmarshal(text, l)
}

// byKey returns each object's metadata, under its key as the page spells it.
func (l *listedMetadata) byKey() map[string]map[string]string {
	byKey := make(map[string]map[string]string, len(l.Contents))
	for _, object := range l.Contents {
		metadata := map[string]string{}
		for _, header := range object.UserMetadata.Headers {
			if name, ok := strings.CutPrefix(strings.ToLower(header.XMLName.Local), "x-amz-meta-"); ok {
				metadata[name] = header.Value
			}
		}
		byKey[object.Key] = metadata
	}
	return byKey
}
