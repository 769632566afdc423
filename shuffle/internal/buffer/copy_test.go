package buffer

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/lexfs/lexfs/layout"
)

// stream is a Source and a Sink that moves bytes in pieces of random sizes, and ends where its bytes do.
type stream struct {
	r     *rand.Rand
	bytes []byte
}

func (s *stream) Next(n int) ([]byte, error) {
	if len(s.bytes) == 0 {
		return nil, io.ErrUnexpectedEOF
	}
	p := s.bytes[:1+s.r.IntN(min(n, len(s.bytes)))]
	s.bytes = s.bytes[len(p):]
	return p, nil
}

func (s *stream) Read(parts [][]byte) (total int, err error) {
	for _, p := range parts {
		n := copy(p, s.bytes)
		if s.bytes, total = s.bytes[n:], total+n; n < len(p) {
			return total, io.ErrUnexpectedEOF
		}
	}
	return total, nil
}

func (s *stream) Room(n int) ([]byte, error) { return s.Next(n) }

func (s *stream) Write(parts [][]byte) error {
	for _, p := range parts {
		s.bytes = s.bytes[copy(s.bytes, p):]
	}
	return nil
}

func TestScatterMarksExactlyWhatItFilled(t *testing.T) {
	const size = 64 << 10
	b, err := New(size)
	if err != nil {
		t.Fatal(err)
	}
	defer b.Free()
	for seed := range uint64(1500) {
		r := rand.New(rand.NewPCG(seed, 0))
		var runs []layout.Stride
		var offsets []int
		for end, longest := int64(0), []int64{4, 17, 70, 1500}[seed%4]; len(runs) < 3; end = runs[len(runs)-1].End() {
			s := layout.Stride{Off: end + r.Int64N(100), Len: 1 + r.Int64N(longest), Count: 1 + r.Int64N(min(9000/longest, 40))}
			s.Step = s.Len + r.Int64N(longest)
			for i := range s.Bytes() {
				offsets = append(offsets, int(s.Off+i/s.Len*s.Step+i%s.Len))
			}
			runs = append(runs, s)
		}
		packed := make([]byte, len(offsets))
		for i := range packed {
			packed[i] = byte(r.Uint32())
		}
		sent := min(r.IntN(2*len(packed)), len(packed))

		b.Clean()
		filled, end := b.Scatter(runs, len(packed), &stream{r, packed[:sent]})
		var dirty []byte
		marked := 0
		for lo, hi := range b.Runs(0, size) {
			for at := lo; at < hi; at, marked = at+1, marked+1 {
				if marked >= sent || at != offsets[marked] {
					t.Fatalf("seed %d: byte %d is dirty after %d bytes of %+v", seed, at, sent, runs)
				}
			}
			dirty = append(dirty, b.Data[lo:hi]...)
		}
		if filled != sent || b.Dirty() != sent || !bytes.Equal(dirty, packed[:sent]) || sent > 0 && end != offsets[sent-1]+1 {
			t.Fatalf("seed %d: %d of %d bytes were filled up to %d, and %d are dirty", seed, filled, sent, end, b.Dirty())
		}
		got := make([]byte, len(packed))
		if err := b.Gather(runs, len(got), &stream{r, got}); err != nil || !bytes.Equal(got[:sent], packed[:sent]) {
			t.Fatalf("seed %d: other bytes came back: %v", seed, err)
		}
	}
}
