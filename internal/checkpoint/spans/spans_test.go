package spans

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestSpansAgreeWithABitmap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			s   Set
			has [40]bool
		)
		draw := func() (lo, hi int64) {
			lo = rapid.Int64Range(0, int64(len(has))-1).Draw(t, "lo")
			return lo, rapid.Int64Range(lo+1, int64(len(has))).Draw(t, "hi")
		}
		obvious := func(lo, hi int64, value bool) (s Set) {
			for i := lo; i < hi; i++ {
				if has[i] == value && len(s) > 0 && s.End() == i {
					s[len(s)-1][1]++
				} else if has[i] == value {
					s = append(s, Span{i, i + 1})
				}
			}
			return s
		}
		for _, op := range rapid.SliceOf(rapid.IntRange(0, 2)).Draw(t, "operations") {
			lo, hi := draw()
			[]func(lo, hi int64){s.Remove, s.Add, func(lo, hi int64) { s.Merge(Set{{lo, hi}}) }}[op](lo, hi)
			for i := lo; i < hi; i++ {
				has[i] = op > 0
			}
			lo, hi = draw()
			if !slices.Equal(s, obvious(0, int64(len(has)), true)) || !slices.Equal(s.Within(lo, hi), obvious(lo, hi, true)) ||
				!slices.Equal(s.Gaps(lo, hi), obvious(lo, hi, false)) || s.Meets(lo, hi) != (obvious(lo, hi, true) != nil) {
				t.Fatalf("%v is not %v", s, has)
			}
		}
	})
}

func TestRanksAreWordedBriefly(t *testing.T) {
	for want, s := range map[string]Set{"rank 3": {{2, 3}}, "ranks 1, 2, 6-100": {{0, 2}, {5, 100}}} {
		if got := s.Ranks(1); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
