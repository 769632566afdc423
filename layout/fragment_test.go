package layout

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// cutOffsets checks that fragments are well formed, and returns the offset of each packed byte.
func cutOffsets(t rapid.TB, fragments []Fragment, extent int64) (offsets []int64) {
	for i, f := range fragments {
		if f.At != len(offsets) || i > 0 && f.Extent <= fragments[i-1].Extent || f.Runs[0].Off < 0 || f.End() > extent {
			t.Fatalf("fragment %d of %+v is out of place", i, fragments)
		}
		for _, s := range f.Runs {
			offsets = append(offsets, shifted(offsetsOf(s), f.Extent*extent)...)
		}
		if f.Len != len(offsets)-f.At || f.Len == 0 {
			t.Fatalf("%+v has %d bytes", f, len(offsets)-f.At)
		}
	}
	return offsets
}

func TestCutPutsEachByteInItsExtent(t *testing.T) {
	var cutter Cutter // reused, as in the engine
	rapid.Check(t, func(t *rapid.T) {
		d, extent := drawPlacedView(t), rapid.Int64Range(1, 70).Draw(t, "extent")
		packed, n, want := d.drawRange(t)
		if got := cutOffsets(t, cutter.Cut(d.View, packed, n, extent), extent); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestCutKeepsStridesAndAllocatesNothing(t *testing.T) {
	v, err := Box([]int64{4, 1 << 40}, []int64{1, 0}, []int64{1, 1 << 40}, 8)
	if err != nil {
		t.Fatal(err)
	}
	var cutter Cutter
	var fragments []Fragment
	allocations := testing.AllocsPerRun(10, func() { fragments = cutter.Cut(v, 1<<40, 2<<20, 4<<20) })
	want := []Stride{{8, 8, 32, 1 << 17}}
	if allocations != 0 || len(fragments) != 2 || fragments[1].Extent != 1<<20+1 || !slices.Equal(fragments[1].Runs, want) {
		t.Errorf("%v allocations for %+v", allocations, fragments)
	}
}

func drawStride(t *rapid.T, base int64) Stride {
	n := rapid.Int64Range(1, 4).Draw(t, "length")
	return Stride{base + rapid.Int64Range(0, 30).Draw(t, "offset"), n, n + rapid.Int64Range(0, 6).Draw(t, "gap"), rapid.Int64Range(1, 6).Draw(t, "count")}
}

var bases = rapid.SampledFrom([]int64{0, 1<<32 - 20, math.MaxInt64 - 200})

func TestOverlapsFindsAnySharedByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base := bases.Draw(t, "base")
		s, u := drawStride(t, base), drawStride(t, base)
		for range 40 {
			want := slices.ContainsFunc(offsetsOf(s), func(off int64) bool { return slices.Contains(offsetsOf(u), off) })
			if s.Overlaps(u) != want || u.Overlaps(s) != want {
				t.Fatalf("%+v and %+v: want %v both ways", s, u, want)
			}
			u.Off++
		}
	})
}

func TestJoinKeepsTheBytesAndFindsPatterns(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base := bases.Draw(t, "base")
		s, u := drawStride(t, base), drawStride(t, base)
		for range 60 {
			joined, ok := s.Join(u)
			want := offsetsOf(s)
			if ok {
				want = append(want, offsetsOf(u)...)
			}
			if !slices.Equal(offsetsOf(joined), want) || !slices.IsSorted(want) || joined.Step < joined.Len {
				t.Fatalf("%+v and %+v gave %+v, %v", s, u, joined, ok)
			}
			u.Off++
		}

		rebuilt, ok := Stride{s.Off, s.Len, s.Len, 1}, true
		for i := int64(1); i < s.Count && ok; i++ {
			rebuilt, ok = rebuilt.Join(Stride{s.Off + i*s.Step, s.Len, s.Len, 1})
		}
		if !ok || !slices.Equal(offsetsOf(rebuilt), offsetsOf(s)) {
			t.Fatalf("the runs of %+v joined to %+v, %v", s, rebuilt, ok)
		}
	})
}
