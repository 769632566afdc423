package description

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
)

// Npy is the Header of a file that is also a .npy file.
const Npy = "npy"

// A Part is one of the arrays that a file holds, one after another.
type Part struct {
	Name     string    `json:"name"`
	Type     string    `json:"dtype"`
	Global   []int64   `json:"global"` // as stored; empty for a single site
	Element  int64     `json:"element"`
	Offset   int64     `json:"offset"`
	Checksum Checksum  `json:"scidac"`
	Cuts     [][]int64 `json:"cuts,omitempty"`
}

func (p Part) size() int64 {
	n, _ := product(p.Element, p.Global)
	return n
}

// Stored returns the file's parts. The one array of version 1 is a part with no name or type.
func (d *Description) Stored() []Part {
	if d.Parts != nil {
		return d.Parts
	}
	return []Part{{Global: d.Global, Element: d.Element, Offset: d.Offset, Checksum: d.Checksum, Cuts: d.Cuts}}
}

// SetSums records the checksum of each part.
func (d *Description) SetSums(sums Sums) {
	for i := range d.Parts {
		d.Parts[i].Checksum = sums.of(i)
	}
	d.Checksum = sums.Total()
}

// CheckSums says how the checksums of what a file holds differ from its description's, if they do.
func (d *Description) CheckSums(sums Sums) error {
	for i, p := range d.Stored() {
		switch got := sums.of(i); {
		case got == p.Checksum:
		case len(d.Parts) > 1:
			return fmt.Errorf("the checksum of its part %q is %v but its description gives %v", p.Name, got, p.Checksum)
		default:
			return fmt.Errorf("its checksum is %v but its description gives %v", got, p.Checksum)
		}
	}
	return nil
}

func (d *Description) npyHeader() []byte {
	t, _ := npy.ParseType(d.Parts[0].Type) // checkParts has tried
	return npy.Header(t, d.Parts[0].Element, d.Parts[0].Global, d.Order == Fortran)
}

// CheckHeader reads the file's .npy header, if it should have one, which no checksum covers.
func (d *Description) CheckHeader(r io.ReaderAt) error {
	if d.Header != Npy {
		return nil
	}
	got, want := make([]byte, d.Offset), d.npyHeader()
	if n, err := r.ReadAt(got, 0); n < len(got) && err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("its .npy header is not %s", bytes.TrimSpace(want[bytes.Index(want, []byte("{'")):]))
	}
	return nil
}

func (d *Description) checkParts() error {
	parts, end := d.Stored(), d.Offset
	if d.Parts == nil && len(d.Global) == 0 || len(parts) == 0 {
		return errors.New("it has no global and no parts")
	}
	var total Checksum
	for _, p := range parts {
		size, ok := product(p.Element, p.Global)
		switch t, err := npy.ParseType(p.Type); {
		case len(p.Global) > maxDimensions:
			return fmt.Errorf("global has %d dimensions, more than %d", len(p.Global), maxDimensions)
		case !ok:
			return fmt.Errorf("global %v and element %d must be positive, and their product fit in 63 bits", p.Global, p.Element)
		case p.Offset < 0 || p.Offset != end || p.Offset > math.MaxInt64-size:
			return fmt.Errorf("offset %d is out of range, or not where the part before ends", p.Offset)
		case d.Parts != nil && (err != nil || p.Element%t.Size != 0):
			return fmt.Errorf("dtype %.40q is no type that fits an element of %d bytes", p.Type, p.Element)
		}
		end, total = end+size, total.Merge(p.Checksum)
	}
	switch {
	case total != d.Checksum:
		return errors.New("the parts' checksums do not add up to scidac")
	case d.Header == "":
	case d.Header != Npy || len(d.Parts) != 1 || len(d.Parts[0].Global) == 0 || int64(len(d.npyHeader())) != d.Offset:
		return fmt.Errorf("header %.20q does not suit the parts", d.Header)
	}
	return nil
}

// Sums is a checksum, or a share of one, for each part of a file. Those that it lacks are zero.
type Sums []Checksum

func (s Sums) of(part int) Checksum {
	if part < len(s) {
		return s[part]
	}
	return Checksum{}
}

// Merge returns the sum of two shares. It alters neither.
func (s Sums) Merge(o Sums) Sums {
	merged := make(Sums, max(len(s), len(o)))
	for i := range merged {
		merged[i] = s.of(i).Merge(o.of(i))
	}
	return merged
}

// Total merges the checksums of all parts.
func (s Sums) Total() (total Checksum) {
	for _, sum := range s {
		total = total.Merge(sum)
	}
	return total
}

// A Summer is an Accumulator for a whole file. It is for one goroutine at a time.
type Summer struct {
	parts      []Part
	sums       Sums
	current    int // the part that sum is for
	start, end int64
	sum        Accumulator
}

// NewSummer returns empty sums for the file's parts.
func (d *Description) NewSummer() *Summer {
	return &Summer{parts: d.Stored(), sums: make(Sums, len(d.Stored()))}
}

// Add sums p, which lies at off in the file. It ignores bytes that are in no part.
func (s *Summer) Add(off int64, p []byte) {
	for len(p) > 0 {
		if off < s.start || off >= s.end {
			i, _ := slices.BinarySearchFunc(s.parts, off, func(p Part, off int64) int { return cmp.Compare(p.Offset+p.size()-1, off) })
			if i == len(s.parts) {
				return
			}
			s.setAside()
			part := s.parts[i]
			s.current, s.start, s.end = i, part.Offset, part.Offset+part.size()
			s.sum = Accumulator{element: part.Element, few: part.size()/part.Element < period}
		}
		n := min(s.end-off, int64(len(p)))
		if skip := max(s.start-off, 0); skip < n {
			s.sum.Add(off+skip-s.start, p[skip:n])
		}
		off, p = off+n, p[n:]
	}
}

func (s *Summer) setAside() {
	if s.end > 0 {
		s.sums[s.current], s.end = s.sums[s.current].Merge(s.sum.Sum()), 0
	}
}

// Sums returns the shares of all that was added, and gives back scratch memory. More may be added afterwards.
func (s *Summer) Sums() Sums {
	s.setAside()
	return slices.Clone(s.sums)
}
