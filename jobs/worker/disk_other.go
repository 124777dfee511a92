//go:build !linux && !darwin

package worker

func diskPercent(string) (percent float64, known bool) { return 0, false }
