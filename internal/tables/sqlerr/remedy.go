package sqlerr

// Remedy returns what a person can do about an error of PostgreSQL, or "".
func Remedy(err error) string {
	isFromPooler := hasState(err, "08P01")
	switch {
	case hasState(err, "28P01"), isFromPooler && messageContains(err, "authentication failed", "no such user"):
		return "correct the user name or the password"
	case hasState(err, "28000"):
		return "correct the user name, or let that role log in from this machine"
	case hasState(err, "3D000"), isFromPooler && messageContains(err, "no such database", "does not exist"):
		return "correct the name of the database, or create it"
	case PermissionDenied(err):
		return "the account needs CONNECT on the database, USAGE on the schema, and SELECT, INSERT, UPDATE and DELETE on its tables; grant what it lacks"
	}
	return ""
}
