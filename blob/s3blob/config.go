package s3blob

import (
	"cmp"
	"context"
	"crypto/tls"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"

	"github.com/couchflow/couchflow/internal/driverutil"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// renewalWindow is how long before their expiry temporary credentials are renewed. By default
// the SDK uses most of them until the very moment that they expire.
const renewalWindow = 5 * time.Minute

// Config says which bucket to use, and how. Only Bucket is required.
type Config struct {
	Bucket string
	// Region is by default taken from the environment or profile, or else us-east-1.
	Region string
	// Endpoint is the address of a compatible store, such as "http://minio:9000". The
	// bucket then goes in the path, unless VirtualHost puts it in the host's name.
	Endpoint    string
	VirtualHost bool
	// TLS holds a private CA or a client certificate.
	TLS *tls.Config

	// Without these, the SDK's default chain finds credentials: in the
	// environment, the shared files, or the role of the pod, task or instance.
	AccessKeyID, SecretAccessKey, SessionToken string

	// Client is an SDK client that the caller has configured, in place of the address, TLS and
	// keys. The store uses a copy of it, which does not retry.
	Client *s3.Client

	// StorageClass is such as "STANDARD_IA". The default is the bucket's.
	StorageClass string
	// Encryption is "AES256", "aws:kms" or "aws:kms:dsse". The default is the
	// bucket's, or "aws:kms" if there is a KMSKeyID.
	Encryption, KMSKeyID string
	// Metadata is given to every object.
	Metadata map[string]string
}

// resolve normalizes and validates c.
func (c *Config) resolve() error {
	c.StorageClass = strings.ToUpper(c.StorageClass)
	c.Metadata = maps.Clone(c.Metadata)
	for _, text := range []*string{&c.Region, &c.Endpoint, &c.AccessKeyID, &c.SecretAccessKey, &c.SessionToken} {
		*text = strings.TrimSpace(*text) // What was read from a file often ends in a newline.
	}
	if c.KMSKeyID != "" {
		c.Encryption = cmp.Or(c.Encryption, "aws:kms")
	}

	var v driverutil.Validator
	isARN := strings.HasPrefix(c.Bucket, "arn:")
	v.Refuse(c.Bucket == "" || strings.ContainsAny(c.Bucket, "/ ") && !isARN, "Bucket",
		"it must be the name of a bucket, without s3:// or a directory")
	v.Add("Endpoint", blobkit.CheckEndpoint(c.Endpoint))
	hasKeyID := c.AccessKeyID != ""
	v.Refuse(hasKeyID != (c.SecretAccessKey != "") || c.SessionToken != "" && !hasKeyID, "AccessKeyID",
		"%s and %s go together, and %s needs both", errs.Field("AccessKeyID"), errs.Field("SecretAccessKey"), errs.Field("SessionToken"))
	v.Refuse(c.Client != nil && (c.Region+c.Endpoint+c.AccessKeyID != "" || c.TLS != nil || c.VirtualHost), "Client",
		"it has its own region, endpoint, TLS and credentials, so leave those fields empty")
	v.Refuse(!slices.Contains([]string{"", "AES256", "aws:kms", "aws:kms:dsse"}, c.Encryption), "Encryption",
		"it must be AES256, aws:kms or aws:kms:dsse")
	v.Refuse(c.KMSKeyID != "" && c.Encryption == "AES256", "KMSKeyID", "it needs the %s aws:kms", errs.Field("Encryption"))
	v.Add("Metadata", blobkit.CheckMetadata(c.Metadata, blobkit.AllowHyphens))
	return v.Err("s3blob")
}

// connect creates the SDK's client.
func (s *Store) connect(ctx context.Context) (*s3.Client, error) {
	if s.cfg.Client != nil {
		return s3.New(s.cfg.Client.Options(), s.adjustOptions), nil
	}
	options := []func(*config.LoadOptions) error{
		config.WithRegion(s.cfg.Region), config.WithDefaultRegion("us-east-1"), config.WithLogger(logging.Nop{}),
		config.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = renewalWindow }),
	}
	if s.cfg.AccessKeyID != "" {
		provider := credentials.NewStaticCredentialsProvider(s.cfg.AccessKeyID, s.cfg.SecretAccessKey, s.cfg.SessionToken)
		options = append(options, config.WithCredentialsProvider(provider))
	}
	loaded, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return nil, blobkit.LoginError(err)
	}
	tlsConfig := s.cfg.TLS
	if sdkClient, ok := loaded.HTTPClient.(*awshttp.BuildableClient); ok && tlsConfig == nil {
		tlsConfig = sdkClient.GetTransport().TLSClientConfig // It has AWS_CA_BUNDLE.
	}
	s.httpClient.Store(blobkit.NewHTTPClient(tlsConfig))
	return s3.NewFromConfig(loaded, s.adjustOptions, func(o *s3.Options) {
		o.HTTPClient = s.httpClient.Load()
		o.BaseEndpoint = cmp.Or(nilIfEmpty(s.cfg.Endpoint), o.BaseEndpoint)
		o.UsePathStyle = o.BaseEndpoint != nil && !s.cfg.VirtualHost
	}), nil
}

// adjustOptions turns off retries, and what many compatible stores refuse: the SDK's checksums,
// and a signature that covers Accept-Encoding. It also classifies the errors of getting credentials.
func (s *Store) adjustOptions(o *s3.Options) {
	o.APIOptions = append(o.APIOptions, leaveAcceptEncodingUnsigned)
	o.Retryer = aws.NopRetryer{}
	o.RetryMaxAttempts = 0
	o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
	o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	if provider := o.Credentials; provider != nil && !aws.IsCredentialsProvider(provider, aws.AnonymousCredentials{}) {
		// The default chain ends at the instance's role if it finds nothing else.
		isExplicit := !aws.IsCredentialsProvider(provider, (*ec2rolecreds.Provider)(nil))
		o.Credentials = aws.CredentialsProviderFunc(func(ctx context.Context) (aws.Credentials, error) {
			found, err := provider.Retrieve(ctx)
			status, _ := response(err)
			return found, s.login.Classify(ctx, err, status, isExplicit)
		})
	}
}

// leaveAcceptEncodingUnsigned moves the SDK's step that sets Accept-Encoding to after the
// signing. Proxies blank or rewrite that header, and so does the S3 endpoint of GCS.
func leaveAcceptEncodingUnsigned(stack *middleware.Stack) error {
	const stepID = "DisableAcceptEncodingGzip"
	if _, ok := stack.Finalize.Get(stepID); !ok { // A presigned URL has no such step.
		return nil
	}
	step, err := stack.Finalize.Remove(stepID)
	if err != nil {
		return err
	}
	return stack.Finalize.Add(step, middleware.After)
}
