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

// classify goes by the code first, since S3 gives several of them odd statuses.
func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	status, header := response(err)
	if _, unanswered := errors.AsType[*smithyhttp.RequestSendError](err); unanswered || blobkit.IsLogin(err) || ctx.Err() != nil {
		return blobkit.NoReply(ctx, err)
	} else if status == 0 { // The SDK could make no request of the settings.
		return blobkit.SetUpError(err)
	}
	reply := blobkit.Reply{Status: status, Header: header, Code: code(err)}
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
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
		reply.OneObject = true
	case "PermanentRedirect", "MovedPermanently", "AuthorizationHeaderMalformed":
		if region := header.Get("X-Amz-Bucket-Region"); region != "" {
			reply.Detail = "set " + errs.SettingName(ctx, "Region") + " to " + region
		}
	}
	return reply.Error(err)
}

// response returns 0 if there was none.
func response(err error) (status int, header http.Header) {
	if failed, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && failed.Response != nil && failed.Response.Response != nil {
		return failed.Response.StatusCode, failed.Response.Header
	}
	return 0, nil
}

func code(err error) string {
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		return refusal.ErrorCode()
	}
	return ""
}
