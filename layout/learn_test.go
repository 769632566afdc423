package layout

import (
	"math/rand/v2"
	"testing"
)

type call struct{ off, n int64 }

// callsOf lists the runs of a view, cut wherever a buffer of some size would fill.
func callsOf(v *View, buffer int64) (calls []call) {
	packed := int64(0)
	v.Walk(0, v.Len(), func(s Stride) {
		for i := range s.Count {
			for off, left := s.Off+i*s.Step, s.Len; left > 0; {
				n := min(left, buffer-packed%buffer)
				calls = append(calls, call{off, n})
				off, left, packed = off+n, left-n, packed+n
			}
		}
	})
	return calls
}

// observe also checks that the learner's answer is the one that its view gave beforehand.
func observe(t *testing.T, l *Learner, c call) bool {
	t.Helper()
	var before *View
	var runs []Stride
	if l.seen > 0 {
		var packed int64
		before, packed = l.Next()
		before.Walk(packed, c.n, func(s Stride) { runs = append(runs, s) })
	}
	predicted := l.Observe(c.off, c.n)
	inView := len(runs) == 1 && runs[0].Count == 1 && runs[0].Off == c.off && runs[0].Len == c.n
	after, packed := l.Next()
	if predicted && (!inView || after != before) || after.Below(c.off+c.n) != packed || after.Below(c.off) != packed-c.n {
		t.Fatalf("%+v: predicted is %v, the view had %+v, and the next call is at %d", c, predicted, runs, packed)
	}
	return predicted
}

func TestALearnerFindsAnyBox(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		dimensions := 1 + r.IntN(5)
		global, start, count := make([]int64, dimensions), make([]int64, dimensions), make([]int64, dimensions)
		for d := range global {
			count[d], start[d] = 1+r.Int64N(6), r.Int64N(4)
			global[d] = start[d] + count[d] + r.Int64N(4)
		}
		box, err := Box(global, start, count, 1+r.Int64N(40))
		header := 1 + r.Int64N(300)
		if err == nil {
			box, err = Shift(box, header)
		}
		if err != nil {
			t.Fatal(err)
		}
		calls := callsOf(box, []int64{1 << 40, 1 + r.Int64N(200)}[r.IntN(2)])
		allowed := dimensions
		switch r.IntN(3) {
		case 0:
			calls, allowed = append([]call{{0, header}}, calls...), dimensions+3
		case 1:
			calls, allowed = calls[r.IntN(len(calls)):], dimensions*(dimensions+1)
		}
		var l Learner
		misses := 0
		for _, c := range calls {
			if !observe(t, &l, c) {
				misses++
			}
		}
		if misses > allowed {
			t.Fatalf("seed %d: %d misses in %d calls of a box of %v in %v", seed, misses, len(calls), count, global)
		}
	}
}

func TestALearnerTakesAnyCalls(t *testing.T) {
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(seed, 1))
		var l Learner
		off := []int64{0, 1<<63 - 1 - 4000}[seed%2]
		for range 300 {
			c := call{max(off+r.Int64N(6)-1, 0), 1 + r.Int64N(3)}
			observe(t, &l, c)
			off = c.off + c.n
		}
	}
}
