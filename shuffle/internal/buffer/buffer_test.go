package buffer

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestMarksAgreeWithAListOfBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.OneOf(rapid.IntRange(1, 400), rapid.IntRange(8000, 14000)).Draw(t, "size")
		b, err := New(size)
		if err != nil {
			t.Fatal(err)
		}
		defer b.Free()
		stretch := func() (int, int) {
			lo := rapid.IntRange(0, size-1).Draw(t, "lo")
			return lo, rapid.IntRange(lo+1, size).Draw(t, "hi")
		}
		want := make([]bool, size)
		for range 12 {
			if rapid.IntRange(0, 5).Draw(t, "clean") == 0 {
				b.Clean()
				clear(want)
			}
			lo, hi := stretch()
			b.Mark(lo, hi)
			copy(want[lo:], slices.Repeat([]bool{true}, hi-lo))

			first, last := b.Span()
			if dirty := len(slices.DeleteFunc(slices.Clone(want), func(d bool) bool { return !d })); b.Dirty() != dirty ||
				first != slices.Index(want, true) || !want[last-1] || slices.Contains(want[last:], true) {
				t.Fatalf("%d dirty from %d to %d, in %v", b.Dirty(), first, last, want)
			}
			lo, hi = stretch()
			runs, holes := make([]bool, size), slices.Repeat([]bool{true}, size)
			for lo, hi := range b.Runs(lo, hi) {
				copy(runs[lo:], slices.Repeat([]bool{true}, hi-lo))
			}
			for lo, hi := range b.Holes(lo, hi) {
				clear(holes[lo:hi])
			}
			if !slices.Equal(runs[lo:hi], want[lo:hi]) || !slices.Equal(holes[lo:hi], want[lo:hi]) || b.Covers(lo, hi) == slices.Contains(want[lo:hi], false) {
				t.Fatalf("from %d to %d: runs %v, holes %v, want %v", lo, hi, runs, holes, want)
			}
		}
	})
}

// A process may have only 65,530 mappings, and a budget can hold more small buffers than that.
func TestSmallBuffersShareMappings(t *testing.T) {
	mappings := func() int {
		maps, err := os.ReadFile("/proc/self/maps")
		if err != nil {
			t.Fatal(err)
		}
		return bytes.Count(maps, []byte("\n"))
	}
	const buffers = 1000
	before := mappings()
	for range buffers {
		b, err := New(64 << 10)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(b.Free)
	}
	if added := mappings() - before; added > buffers/2 {
		t.Errorf("%d buffers took %d mappings", buffers, added)
	}
}
