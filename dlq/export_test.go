package dlq

import "github.com/couchflow/couchflow"

const OriginIndex = originIndex

func (s *SQL) ListQuery(q couchflow.DLQQuery) (query string, args []any, err error) {
	return s.listQuery(q)
}
