// Package flow holds the parts of flow control that the engine shares with drivers and jobs.
package flow
