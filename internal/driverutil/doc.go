// Package driverutil holds helpers for sources, sinks, stores and transformers.
package driverutil
