package webhook

import (
	"crypto/sha256"
	"fmt"

	"github.com/couchflow/couchflow"
)

// IdempotencyKey returns the key that the given job sends with a change. Call it in
// [Config.Encode] to put the key into your own form of a batch.
//
// The key is the same however often the change is read or sent, until the job starts
// over. It leaves out the sequence, which differs from one read to the next, and the body,
// to which a transformer or an attachment's link may add the time.
func IdempotencyKey(job string, c couchflow.Change) string {
	sum := sha256.New()
	_, _ = fmt.Fprintf(sum, "%q %d %q %q %q %q %s", job, c.ResetID, c.Origin, c.ID, c.Rev, c.Occurrence, c.Op)
	if c.Rev == "" && c.Occurrence == "" { // The source gives nothing better to tell its changes apart.
		_, _ = fmt.Fprintf(sum, " %q %s", c.Seq, []byte(c.Doc))
	}
	return fmt.Sprintf("%.16x", sum.Sum(nil))
}

// batchKey returns the key of a request that holds all the changes but the failed ones.
func batchKey(job string, changes []couchflow.Change, failed map[int]error) string {
	sum := sha256.New()
	for i, c := range changes {
		if failed[i] == nil {
			_, _ = fmt.Fprint(sum, IdempotencyKey(job, c))
		}
	}
	return fmt.Sprintf("%.16x", sum.Sum(nil))
}
