package azureblob

import (
	"context"
	"errors"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/bloberror"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// classify turns an error of the SDK into a classified [*blob.Error].
func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	refusal, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok || blobkit.IsLoginError(err) {
		return blobkit.ClassifyNoReply(ctx, err)
	}
	reply := blobkit.Reply{Status: refusal.StatusCode, Code: refusal.ErrorCode}
	if refusal.RawResponse != nil {
		reply.Header = refusal.RawResponse.Header
	}
	switch bloberror.Code(reply.Code) {
	case bloberror.AuthenticationFailed, bloberror.InvalidAuthenticationInfo:
		reply.Reason = blob.ReasonAuth
	case bloberror.ServerBusy:
		reply.Reason = blob.ReasonRateLimit
	case bloberror.MD5Mismatch:
		reply.Reason = blob.ReasonConnection
	case bloberror.InvalidBlockList: // Another upload to the name has committed.
		reply.UploadLost = true
	case bloberror.BlobArchived, bloberror.BlobBeingRehydrated, bloberror.BlobImmutableDueToPolicy,
		bloberror.InvalidBlobOrBlock, bloberror.InvalidBlobType,
		bloberror.LeaseIDMissing, bloberror.MetadataTooLarge, bloberror.SnapshotsPresent:
		reply.IsObjectSpecific = true
	}
	return reply.Classify(err)
}
