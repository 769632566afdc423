package stats

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func series(samples ...float64) (s Series) {
	for _, x := range samples {
		s.Add(x)
	}
	return s
}

func TestSeries(t *testing.T) {
	for want, s := range map[string]Series{
		"-":                {},
		"0.0123":           series(0.01234),
		"552 (99.9-1571)":  series(1571.2, 99.94, 552),
		"2.50 (1.00-100)":  series(99.99, 1, 3, 2),
		"0 (0-0.0001)":     series(0, 0, 0.0001),
		"10.0 (10.0-10.0)": series(9.999, 9.999),
	} {
		if got := s.String(); got != want {
			t.Errorf("%v reads %q, want %q", s.Samples, got, want)
		}
	}
	if s := series(3, 1, 2); !slices.Equal(s.Samples, []float64{3, 1, 2}) {
		t.Errorf("the samples lost their order: %v", s.Samples)
	}
}

func TestCompare(t *testing.T) {
	around := func(x float64) Series { return series(math.Exp(x-1), math.Exp(x), math.Exp(x+1)) }
	for _, c := range []struct {
		name        string
		times, base Series
		want        Verdict
	}{
		{"half the time", series(1, 1.1, 0.9), series(2, 2.1, 1.9), Faster},
		{"twice the time", series(2, 2.1, 1.9), series(1, 1.1, 0.9), Slower},
		{"no spread", series(1, 1), series(2, 2), Faster},
		{"one pair", series(1), series(100), Noisy},
		{"overlapping", series(1, 3, 2), series(2.5, 1.5, 3.5), Noisy},
		{"steady but slight", series(100, 100.01, 100.02), series(101, 101.01, 101.02), Noisy},
		// With logarithms that deviate by 1, and three samples a side, the tables put the limit at 2.776 * sqrt(2/3) = 2.267.
		{"just inside the limit", around(10), around(12.25), Noisy},
		{"just outside it", around(10), around(12.28), Faster},
		{"one slow run", series(2, 2, 2), series(7, 7, 12), Faster},
	} {
		if got := Compare(c.times, c.base); got != c.want {
			t.Errorf("%s: %s, want %s", c.name, got, c.want)
		}
	}
}

func TestNoiseAloneRarelyGivesAVerdict(t *testing.T) {
	const trials = 4000
	random := rand.New(rand.NewPCG(1, 2))
	draw := func() Series {
		return series(1+random.ExpFloat64(), 1+random.ExpFloat64(), 1+random.ExpFloat64())
	}
	wrong := 0
	for range trials {
		if Compare(draw(), draw()) != Noisy {
			wrong++
		}
	}
	if wrong > trials/20 {
		t.Errorf("%d of %d pairs from one distribution were told apart", wrong, trials)
	}
}
