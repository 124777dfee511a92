package s3blob

import (
	"context"
	"errors"
	"net/http"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/errs"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// classify turns an error of the SDK into a classified [*blob.Error]. It looks at the error code
// first, since S3 gives several codes misleading statuses.
func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	status, header := response(err)
	if _, unanswered := errors.AsType[*smithyhttp.RequestSendError](err); unanswered || blobkit.IsLoginError(err) || ctx.Err() != nil {
		return blobkit.ClassifyNoReply(ctx, err)
	}
	if status == 0 { // The SDK could not build a request from the settings.
		return blobkit.ConfigError(err)
	}
	reply := blobkit.Reply{Status: status, Header: header}
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		reply.Code = refusal.ErrorCode()
		reply.Detail = refusal.ErrorMessage()
	}
	switch reply.Code {
	case "SignatureDoesNotMatch":
		reply.Reason = blob.ReasonAuth
		reply.Detail = "the secret key is wrong, or a proxy does not pass on the Host header"
	case "InvalidAccessKeyId", "ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired", "RequestTimeTooSkewed":
		reply.Reason = blob.ReasonAuth
	case "SlowDown", "SlowDownRead", "SlowDownWrite", "KMS.ThrottlingException":
		reply.Reason = blob.ReasonRateLimit
	case "RequestTimeout", "IncompleteBody", "BadDigest":
		reply.Reason = blob.ReasonConnection
	case "InternalError", "OperationAborted", "ConditionalRequestConflict":
		reply.Reason = blob.ReasonServerError
	case "NoSuchUpload", "InvalidPart":
		reply.UploadLost = true
	case "KeyTooLongError", "EntityTooLarge", "MetadataTooLarge", "InvalidObjectName", "XMinioInvalidObjectName", "XMinioObjectExistsAsDirectory":
		reply.IsObjectSpecific = true
	case "PermanentRedirect", "MovedPermanently", "AuthorizationHeaderMalformed":
		if region := header.Get("X-Amz-Bucket-Region"); region != "" {
			reply.Detail = "set " + errs.SettingName(ctx, "Region") + " to " + region
		}
	}
	return reply.Classify(err)
}

// response returns the HTTP status and header in an error of the SDK, or 0 if there was no response.
func response(err error) (status int, header http.Header) {
	if failed, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && failed.Response != nil && failed.Response.Response != nil {
		return failed.Response.StatusCode, failed.Response.Header
	}
	return 0, nil
}
