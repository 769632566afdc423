package proto

import (
	"bytes"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/layout"
)

func offsets(f layout.Fragment) (all []int64) {
	for _, s := range f.Runs {
		for i := range s.Bytes() {
			all = append(all, s.Off+i/s.Len*s.Step+i%s.Len)
		}
	}
	return all
}

func TestAFragmentResumesAtAnyByte(t *testing.T) {
	whole := layout.Fragment{At: 10, Len: 23, Runs: []layout.Stride{{Off: 1, Len: 3, Step: 5, Count: 4}, {Off: 30, Len: 7, Step: 7, Count: 1}, {Off: 40, Len: 2, Step: 3, Count: 2}}}
	for n := range whole.Len {
		rest := After(whole, n)
		var m Message
		packed, err := m.Decode((&Message{Fragments: []layout.Fragment{rest}}).Encode(nil), 4096)
		if err != nil || packed != rest.Len || rest.At != 10+n || !slices.Equal(offsets(rest), offsets(whole)[n:]) {
			t.Errorf("after %d bytes: %+v: %v", n, rest, err)
		}
	}
}

func FuzzMessage(f *testing.F) {
	const extent = 4096
	var cutter layout.Cutter
	run, _ := layout.Run(3, 100)
	v, _ := layout.Repeat(run, 50, 250)
	m := Message{ID: 7, Handle: 1, Fragments: cutter.Cut(v, 0, 5000, extent)}
	f.Add(m.Encode(nil))
	f.Add(m.Encode(nil)[:40])
	f.Fuzz(func(t *testing.T, head []byte) {
		var m Message
		packed, err := m.Decode(head, extent)
		if err != nil {
			return
		}
		for _, fr := range m.Fragments {
			var covered [extent]bool
			for _, s := range fr.Runs {
				for i := range s.Bytes() {
					at := s.Off + i/s.Len*s.Step + i%s.Len
					if covered[at] {
						t.Fatalf("byte %d is in two runs", at)
					}
					covered[at], packed = true, packed-1
				}
			}
		}
		if packed != 0 || !bytes.Equal(m.Encode(nil), head) {
			t.Fatalf("%d bytes are unaccounted for, or it does not encode as it came", packed)
		}
	})
}
