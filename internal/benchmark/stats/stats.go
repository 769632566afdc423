// Package stats summarises repeated measurements, and says whether two sets of them differ.
package stats

import (
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"
)

// Series is every sample of one measure, in the order taken, with their median and spread.
type Series struct {
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
}

// Add records one more sample.
func (s *Series) Add(sample float64) {
	s.Samples = append(s.Samples, sample)
	sorted := slices.Sorted(slices.Values(s.Samples))
	n := len(sorted)
	s.Median, s.Min, s.Max = (sorted[(n-1)/2]+sorted[n/2])/2, sorted[0], sorted[n-1]
}

// String is the median and, if there are several samples, their range: "552 (510-571)".
func (s Series) String() string {
	switch len(s.Samples) {
	case 0:
		return "-"
	case 1:
		return Round(s.Median)
	}
	return Round(s.Median) + " (" + Round(s.Min) + "-" + Round(s.Max) + ")"
}

// Round writes x with about three significant digits and no exponent.
func Round(x float64) string {
	decimals := 0
	for limit := 99.95; x != 0 && math.Abs(x) < limit && decimals < 4; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(x, 'f', decimals, 64)
}

// Verdict says how one set of times compares with another.
type Verdict string

// The verdicts.
const (
	Faster Verdict = "faster"
	Slower Verdict = "slower"
	Noisy  Verdict = "too noisy to say"
)

const (
	confidence = 0.95
	// Runs differ by this much for reasons that repeating them does not reveal, such as their order.
	leastDifference = 0.02
)

// Rule tells readers of a result what Compare does.
const Rule = "Faster and slower mean that Welch's t-test on the times' logarithms finds a difference at 95% confidence and that the medians differ by 2% or more. Anything else is too noisy to say."

// Compare judges times against base. A difference counts if Welch's t-test finds it and the medians
// show it too. One sample has no spread to judge by, so it never does.
func Compare(times, base Series) Verdict {
	n, m := float64(len(times.Samples)), float64(len(base.Samples))
	if n < 2 || m < 2 {
		return Noisy
	}
	mean, variance := logMoments(times)
	baseMean, baseVariance := logMoments(base)
	margin := 0.0
	if a, b := variance/n, baseVariance/m; a+b > 0 {
		freedom := (a + b) * (a + b) / (a*a/(n-1) + b*b/(m-1))
		margin = distuv.StudentsT{Sigma: math.Sqrt(a + b), Nu: freedom}.Quantile((1 + confidence) / 2)
	}
	switch {
	case mean+margin < baseMean && times.Median < base.Median*(1-leastDifference):
		return Faster
	case mean-margin > baseMean && times.Median > base.Median*(1+leastDifference):
		return Slower
	}
	return Noisy
}

// logMoments works on logarithms, since noise multiplies a time: one slow run must not hide a large ratio.
func logMoments(s Series) (mean, variance float64) {
	logs := make([]float64, len(s.Samples))
	for i, sample := range s.Samples {
		logs[i] = math.Log(sample)
	}
	return stat.MeanVariance(logs, nil)
}
