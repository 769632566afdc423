// Package description is FILE.json, which lies beside a global file and gives its shape and checksum, and
// the sequence by which the two take their final names.
package description

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// Suffix turns a global file's name into its description's.
	Suffix = ".json"
	// MaxSize bounds a description. Only the ranks' prefixes make one large.
	MaxSize = 256 << 20

	// Each value and each object takes many times more memory than its text.
	maxValues, maxObjects = 1<<22 + 1<<16, 1 << 12

	maxDimensions = 32
	format        = "lexfs-array"
	newest        = 2 // version
)

// The values of Order and RankOrder.
const (
	Fortran = "fortran" // first dimension fastest
	C       = "c"       // last dimension fastest
)

var (
	// ErrForeign means that the file with a description's name is some other program's JSON.
	ErrForeign = errors.New("not a lexfs description")
	// ErrDamaged means that a description cannot be understood.
	ErrDamaged = errors.New("damaged description")
	// ErrVersion means that a description is in a format that this lexfs does not know.
	ErrVersion = errors.New("unknown description version")
)

// Description says what a global file holds. Version 1 has one array, and version 2 a list of parts.
type Description struct {
	Global   []int64  `json:"global,omitempty"` // as stored, so with any ghost sites kept at the edges
	Order    string   `json:"order"`
	Element  int64    `json:"element,omitempty"`
	Offset   int64    `json:"offset"` // of the first part
	Checksum Checksum `json:"scidac"` // with parts, all of theirs merged

	Header string `json:"header,omitempty"` // Npy, if the bytes before Offset are numpy's header
	Parts  []Part `json:"parts,omitempty"`

	// The decomposition that wrote the file. A reader needs it only to make sense of Prefixes.
	Grid       []int64   `json:"grid,omitempty"`
	RankOrder  string    `json:"rank_order,omitempty"`
	Cuts       [][]int64 `json:"cuts,omitempty"`
	RankDigits int       `json:"rank_digits,omitempty"` // the width to which the blocks' names padded the rank
	Prefixes   [][]byte  `json:"prefixes,omitempty"`    // each block's own header, by rank from 0
}

type heading struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
}

// Payload is the size of all the parts in bytes.
func (d *Description) Payload() (n int64) {
	for _, p := range d.Stored() {
		n += p.size()
	}
	return n
}

// Size is the size of the file.
func (d *Description) Size() int64 { return d.Offset + d.Payload() }

// Encode returns the text of FILE.json. It refuses what Parse would.
func (d *Description) Encode() ([]byte, error) {
	if err := d.check(); err != nil {
		return nil, fmt.Errorf("cannot describe the file: %w", err)
	}
	version := 1
	if d.Parts != nil {
		version = 2
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false) // types begin with < or >
	err := encoder.Encode(struct {
		heading
		*Description
	}{heading{format, version}, d})
	if err != nil {
		return nil, err
	}
	if text.Len() > MaxSize {
		return nil, fmt.Errorf("the ranks' prefixes need a description of %d bytes, over the limit of %d", text.Len(), MaxSize)
	}
	return text.Bytes(), checkCounts(text.Bytes())
}

func checkCounts(text []byte) error {
	if bytes.Count(text, []byte(",")) > maxValues || bytes.Count(text, []byte("{")) > maxObjects {
		return fmt.Errorf("it is over a description's limit of %d values and %d objects", maxValues, maxObjects)
	}
	return nil
}

// Parse reads the text of FILE.json. Its errors match ErrForeign, ErrVersion or ErrDamaged.
func Parse(text []byte) (*Description, error) {
	text = bytes.TrimPrefix(text, []byte("\uFEFF"))
	if len(text) > MaxSize || foreign(text) {
		return nil, ErrForeign
	}
	if err := checkCounts(text); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	var head heading
	if err := json.Unmarshal(text, &head); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	if head.Format != format {
		return nil, ErrForeign
	}
	if head.Version < 1 || head.Version > newest {
		return nil, fmt.Errorf("%w %d: this lexfs reads versions 1 to %d; use the lexfs that wrote the file", ErrVersion, head.Version, newest)
	}
	var body struct {
		Description
		Checksum *Checksum `json:"scidac"` // a pointer, to tell a missing checksum from zeros
	}
	if err := json.Unmarshal(text, &body); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	if body.Checksum == nil {
		return nil, fmt.Errorf("%w: scidac is missing", ErrDamaged)
	}
	d := &body.Description
	d.Checksum = *body.Checksum
	if (head.Version == 2) != (d.Parts != nil) {
		return nil, fmt.Errorf("%w: version 2, and no other, has parts", ErrDamaged)
	}
	if err := d.check(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return d, nil
}

// foreign reports whether text starts with a whole JSON value and never names our format. Text that is
// not JSON at all may be what is left of a description, so it does not count.
func foreign(text []byte) bool {
	if bytes.Contains(text, []byte(format)) {
		return false
	}
	return json.NewDecoder(bytes.NewReader(text)).Decode(new(json.RawMessage)) == nil
}

func (d *Description) check() error {
	if err := d.checkParts(); err != nil {
		return err
	}
	switch {
	case d.Order != Fortran && d.Order != C:
		return fmt.Errorf("order is %.20q, not %q or %q", d.Order, Fortran, C)
	case d.RankDigits < 0 || d.RankDigits > unix.NAME_MAX:
		return fmt.Errorf("rank_digits %d is out of range", d.RankDigits)
	}
	if len(d.Prefixes) == 0 {
		return nil
	}
	if ranks, ok := product(1, d.Grid); !ok || len(d.Grid) == 0 || ranks != int64(len(d.Prefixes)) {
		return fmt.Errorf("there are %d prefixes, which is not one for each rank of grid", len(d.Prefixes))
	}
	for rank, prefix := range d.Prefixes {
		if len(prefix) != len(d.Prefixes[0]) {
			return fmt.Errorf("the prefixes of ranks 0 and %d differ in length", rank)
		}
	}
	return nil
}

// product multiplies positive numbers, and reports whether they were and the result fits.
func product(n int64, factors []int64) (int64, bool) {
	for _, f := range factors {
		if n < 1 || f < 1 || f > math.MaxInt64/n {
			return 0, false
		}
		n *= f
	}
	return n, n > 0
}

// hexPair has the names of the scidacChecksum XML element.
type hexPair struct {
	A string `json:"suma"`
	B string `json:"sumb"`
}

// MarshalJSON writes the pair in hexadecimal.
func (c Checksum) MarshalJSON() ([]byte, error) {
	return json.Marshal(hexPair{fmt.Sprintf("%08x", c.A), fmt.Sprintf("%08x", c.B)})
}

// UnmarshalJSON reads the pair, with or without leading zeros.
func (c *Checksum) UnmarshalJSON(text []byte) error {
	var pair hexPair
	if err := json.Unmarshal(text, &pair); err != nil {
		return err
	}
	a, errA := strconv.ParseUint(pair.A, 16, 32)
	b, errB := strconv.ParseUint(pair.B, 16, 32)
	if errA != nil || errB != nil {
		return errors.New("suma and sumb must be 32-bit hexadecimal numbers")
	}
	*c = Checksum{uint32(a), uint32(b)}
	return nil
}
