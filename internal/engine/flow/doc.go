// Package flow holds the building blocks of the engine that need none of the root package's
// types, such as waiting and backoff. Drivers and jobs use some of them too.
package flow
