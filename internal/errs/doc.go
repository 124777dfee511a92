// Package errs holds the error helpers that the engine and the drivers share.
// It does not import the root package, so the root package can import it.
package errs
