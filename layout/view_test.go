package layout

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// A drawn view comes with the offset of each packed byte, and with its encoding.
type drawnView struct {
	*View
	offsets []int64
	words   []int64
}

func (d drawnView) end() int64 {
	if len(d.offsets) == 0 {
		return 0
	}
	return d.offsets[len(d.offsets)-1] + 1
}

func shifted(offsets []int64, by int64) (moved []int64) {
	for _, off := range offsets {
		moved = append(moved, off+by)
	}
	return moved
}

func (d drawnView) shift(t *rapid.T, by int64) drawnView {
	v, err := Shift(d.View, by)
	if err != nil {
		t.Fatal(err)
	}
	return drawnView{v, shifted(d.offsets, by), append([]int64{tagShift, by}, d.words...)}
}

func drawView(t *rapid.T, depth int) (d drawnView) {
	gap := rapid.SampledFrom([]int64{0, 0, 1, 2, 7})
	var err error
	switch kind := rapid.IntRange(0, 3).Draw(t, "kind"); {
	case depth == 0 || kind == 3:
		off, n := gap.Draw(t, "offset"), rapid.SampledFrom([]int64{1, 2, 3, 9, 0}).Draw(t, "length")
		d.View, err = Run(off, n)
		d.offsets, d.words = offsetsOf(Stride{off, n, n, 1}), []int64{tagRun, off, n}
	case kind < 2:
		child, count := drawView(t, depth-1), rapid.SampledFrom([]int64{2, 3, 4, 1, 0}).Draw(t, "count")
		step := gap.Draw(t, "gap")
		if len(child.offsets) > 0 {
			step += child.end() - child.offsets[0]
		}
		d.View, err = Repeat(child.View, count, step)
		d.words = append([]int64{tagRepeat, count, step}, child.words...)
		for i := range count {
			d.offsets = append(d.offsets, shifted(child.offsets, i*step)...)
		}
	default:
		parts := make([]*View, rapid.IntRange(0, 3).Draw(t, "parts"))
		d.words = []int64{tagConcat, int64(len(parts))}
		for i := range parts {
			part := drawView(t, depth-1).shift(t, d.end())
			parts[i], d.offsets, d.words = part.View, append(d.offsets, part.offsets...), append(d.words, part.words...)
		}
		d.View, err = Concat(parts...)
	}
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// drawPlacedView puts some views across 2^32, and some at the very end of the offsets.
func drawPlacedView(t *rapid.T) drawnView {
	d := drawView(t, 4)
	return d.shift(t, rapid.SampledFrom([]int64{0, 1<<32 - 5, math.MaxInt64 - d.end()}).Draw(t, "place"))
}

func offsetsOf(s Stride) (offsets []int64) {
	for i := range s.Count {
		for j := range s.Len {
			offsets = append(offsets, s.Off+i*s.Step+j)
		}
	}
	return offsets
}

func walked(v *View, packed, n int64) (offsets []int64) {
	v.Walk(packed, n, func(s Stride) { offsets = append(offsets, offsetsOf(s)...) })
	return offsets
}

// drawRange may pass the end of the view.
func (d drawnView) drawRange(t *rapid.T) (packed, n int64, want []int64) {
	size := int64(len(d.offsets))
	packed, n = rapid.Int64Range(0, size+1).Draw(t, "packed"), size+2-rapid.Int64Range(0, size+2).Draw(t, "short by")
	return packed, n, d.offsets[min(packed, size):min(packed+n, size)]
}

func encode(words ...int64) (b []byte) {
	for _, w := range words {
		b = binary.LittleEndian.AppendUint64(b, uint64(w))
	}
	return b
}

func TestViewAgreesWithItsListOfOffsets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		d := drawPlacedView(t)
		parsed, err := ParseView(encode(d.words...))
		if err != nil {
			t.Fatal(err)
		}
		for _, v := range []*View{d.View, parsed} {
			packed, n, want := d.drawRange(t)
			if got := walked(v, packed, n); !slices.Equal(got, want) || v.Len() != int64(len(d.offsets)) {
				t.Fatalf("walked %v of %d bytes, want %v of %d", got, v.Len(), want, len(d.offsets))
			}
			for _, off := range d.offsets {
				for _, near := range []int64{off - 1, off, off + 1} {
					if below, _ := slices.BinarySearch(d.offsets, near); v.Below(near) != int64(below) {
						t.Fatalf("%d bytes below %d, want %d", v.Below(near), near, below)
					}
				}
			}
			v.Walk(0, v.Len(), func(s Stride) {
				if s.Len < max(1, v.ShortestRun()) || s.Count < 1 || s.Step < s.Len {
					t.Fatalf("%+v in a view whose shortest run is %d", s, v.ShortestRun())
				}
			})
		}
	})
}

func TestWalkCostsAStrideNotARun(t *testing.T) {
	v, err := Box([]int64{1 << 20, 1 << 20, 1 << 18}, []int64{3, 0, 0}, []int64{2, 1 << 20, 1 << 18}, 8)
	if err != nil {
		t.Fatal(err)
	}
	var got []Stride
	v.Walk(1<<40+4, 1<<41, func(s Stride) { got = append(got, s) })
	const first, step = 1<<59 + 24, 8 << 20
	want := []Stride{{first + 4, 12, 12, 1}, {first + step, 16, step, 1<<37 - 1}, {first + 1<<60, 4, 4, 1}}
	if !slices.Equal(got, want) || v.Below(first+4) != 1<<40+4 {
		t.Errorf("got %v and %d bytes below, want %v", got, v.Below(first+4), want)
	}
}

func TestBoxHoldsExactlyItsSites(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var global, start, count []int64
		sites, element := int64(1), rapid.Int64Range(1, 3).Draw(t, "element")
		for range rapid.IntRange(1, 6).Draw(t, "dimensions") {
			n := rapid.Int64Range(1, 4).Draw(t, "sites")
			first := rapid.Int64Range(0, n-1).Draw(t, "start")
			global, start, sites = append(global, n), append(start, first), sites*n
			count = append(count, n-first-rapid.Int64Range(0, n-first).Draw(t, "short by"))
		}
		var want []int64
		for off := range sites * element {
			inside, rest := true, off/element
			for d, n := range global {
				inside, rest = inside && rest%n >= start[d] && rest%n < start[d]+count[d], rest/n
			}
			if inside {
				want = append(want, off)
			}
		}
		v, err := Box(global, start, count, element)
		if err != nil {
			t.Fatal(err)
		}
		if got := walked(v, 0, math.MaxInt64); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestBoxRefuses(t *testing.T) {
	for name, c := range map[string][3][]int64{
		"past the end":     {{4}, {2}, {3}},
		"negative start":   {{4}, {-1}, {2}},
		"negative count":   {{4}, {1}, {-1}},
		"start that wraps": {{4}, {math.MaxInt64}, {2}},
		"lists differ":     {{4, 4}, {0}, {4, 4}},
		"size overflows":   {{1 << 30, 1 << 30}, {0, 0}, {1, 1}},
	} {
		if _, err := Box(c[0], c[1], c[2], 8); err == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestSplitTilesWithTheLongPartsFirst(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.OneOf(rapid.Int64Range(0, 200), rapid.Int64Range(math.MaxInt64-200, math.MaxInt64)).Draw(t, "sites")
		parts := rapid.Int64Range(1, 60).Draw(t, "parts")
		_, longest := Split(n, parts, 0)
		next, before := int64(0), longest
		for i := range parts {
			start, count := Split(n, parts, i)
			if start != next || count > before || count < longest-1 {
				t.Fatalf("part %d is %d from %d, after one of %d that ends at %d", i, count, start, before, next)
			}
			next, before = start+count, count
		}
		if next != n {
			t.Fatalf("the parts end at %d", next)
		}
	})
}

func TestParseViewRefuses(t *testing.T) {
	nested := []int64{tagRun, 0, 1}
	for level, step := 0, int64(2); level <= MaxDepth; level, step = level+1, step*2+1 {
		nested = append([]int64{tagRepeat, 2, step}, nested...)
	}
	for name, c := range map[string]struct {
		encoded []byte
		want    error
	}{
		"empty":            {nil, errMalformed},
		"cut short":        {encode(tagRun, 0, 1)[:23], errMalformed},
		"trailing bytes":   {encode(tagRun, 0, 1, 0), errMalformed},
		"unknown tag":      {encode(9, 0, 1), errMalformed},
		"too few parts":    {encode(tagConcat, math.MaxInt64, tagRun, 0, 1), errMalformed},
		"negative parts":   {encode(tagConcat, -1), errMalformed},
		"negative offset":  {encode(tagRun, -1, 1), errOverflow},
		"run overflows":    {encode(tagRun, math.MaxInt64, 1), errOverflow},
		"repeat overflows": {encode(tagRepeat, 1<<32+1, 1<<32, tagRun, 0, 1), errOverflow},
		"shift overflows":  {encode(tagShift, math.MaxInt64, tagRun, 5, 1), errOverflow},
		"shift below zero": {encode(tagShift, -6, tagRun, 5, 1), errOverflow},
		"copies overlap":   {encode(tagRepeat, 2, 3, tagRun, 0, 4), errOrder},
		"parts descend":    {encode(tagConcat, 2, tagRun, 8, 1, tagRun, 0, 1), errOrder},
		"too deep":         {encode(nested...), ErrTooLarge},
		"endless shifts":   {encode(slices.Repeat([]int64{tagShift, 0}, 1000)...), ErrTooLarge},
		"too long":         {make([]byte, MaxEncodedView+1), ErrTooLarge},
	} {
		if _, err := ParseView(c.encoded); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

// Whatever is accepted must ascend within 63 bits, and Below must undo Walk.
func FuzzParseView(f *testing.F) {
	f.Add(encode(tagRun, 0, math.MaxInt64), int64(math.MaxInt64-3))
	f.Add(encode(tagRepeat, 3, 1<<61, tagRepeat, 4, 8, tagRun, 2, 3), int64(5))
	f.Add(encode(tagShift, -4, tagConcat, 2, tagRun, 4, 4, tagRepeat, 1<<40, 16, tagRun, 8, 1), int64(1<<39))
	f.Fuzz(func(t *testing.T, encoded []byte, packed int64) {
		v, err := ParseView(encoded)
		if err != nil || v.Len() == 0 {
			return
		}
		packed = int64(uint64(packed) % uint64(v.Len()))
		offsets := walked(v, packed, 200)
		if int64(len(offsets)) != min(200, v.Len()-packed) || offsets[0] < 0 || !slices.IsSorted(offsets) {
			t.Fatalf("from %d of %d bytes: %v", packed, v.Len(), offsets)
		}
		for i, off := range offsets {
			if got := v.Below(off); got != packed+int64(i) {
				t.Fatalf("byte %d is at %d, which has %d below it", packed+int64(i), off, got)
			}
		}
		if got := cutOffsets(t, new(Cutter).Cut(v, packed, 200, 7), 7); !slices.Equal(got, offsets) {
			t.Fatalf("cut into %v, want %v", got, offsets)
		}
	})
}
