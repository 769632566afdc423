package lustre

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sys/unix"
)

// The records of the lustre.lov attribute, as lustre_user.h defines them.
const (
	magicV1        = 0x0BD10BD0
	magicV3        = 0x0BD30BD0
	magicSpecific  = 0x0BD50BD0 // v3 with a list of OSTs
	magicComposite = 0x0BD60BD0
	magicForeign   = 0x0BD70BD0
	magicExtending = 0x0BD80BD0 // a composite, as the server stores a self-extending one

	sizeV1, sizeV3, sizeObject = 32, 48, 24
	sizeComposite, sizeEntry   = 32, 48
	sizeForeign                = 16

	patternRAID0       = 0x001
	patternMDT         = 0x100
	patternOverstriped = 0x200
	patternReleased    = 0x80000000
	patternDefault     = 0xFFFFFFFF

	flagStale        = 0x01
	flagPreferWrite  = 0x04
	flagInstantiated = 0x10
	flagExtension    = 0x40
	flagParity       = 0x80

	granule     = 64 << 10
	maxCount    = 2000
	maxPoolName = 15
	allOSTs     = 0xFFFF // and each count below it, down to allOSTsWide, is one more stripe on every OST
	allOSTsWide = 0xFFE0
	anyOST      = 0xFFFF
	endOfFile   = math.MaxInt64
)

var (
	le           = binary.LittleEndian
	errMalformed = errors.New("malformed layout")
)

// A lov is a file's layout or a directory's default: the components of the mirror that writes go to.
type lov struct {
	components []component
	mirrors    int
}

// A component's size and count are 0 where a default leaves them to the filesystem.
type component struct {
	start, end   int64
	size         int64
	count        int
	pool         string
	onMDT        bool
	overstriped  bool
	instantiated bool // it has its objects, so count is a fact and not a wish
}

func (l lov) equal(other lov) bool {
	return l.mirrors == other.mirrors && slices.Equal(l.components, other.components)
}

func parse(b []byte) (lov, error) {
	if len(b) < sizeV1 {
		return lov{}, errMalformed
	}
	if magic := le.Uint32(b); magic == magicComposite || magic == magicExtending {
		return parseComposite(b)
	}
	c, err := parseBody(b)
	if err != nil {
		return lov{}, err
	}
	c.end = endOfFile
	return lov{[]component{c}, 1}, c.check()
}

func parseBody(b []byte) (c component, err error) {
	if len(b) < sizeV1 {
		return c, errMalformed
	}
	magic, objects := le.Uint32(b), b[sizeV1:]
	switch {
	case magic != magicV1 && magic != magicV3 && magic != magicSpecific:
		return c, fmt.Errorf("unknown kind of layout %#08x", magic)
	case magic != magicV1 && len(b) < sizeV3:
		return c, errMalformed
	case magic != magicV1:
		c.pool, objects = unix.ByteSliceToString(b[sizeV1:sizeV1+maxPoolName]), b[sizeV3:]
	}
	c.size, c.count = int64(le.Uint32(b[24:])), int(le.Uint16(b[28:]))
	c.instantiated = magic != magicSpecific && c.count > 0 && len(objects)/sizeObject >= c.count
	switch pattern := le.Uint32(b[4:]); pattern {
	case 0, patternDefault, patternRAID0:
	case patternRAID0 | patternOverstriped, patternOverstriped:
		c.overstriped = true
	case patternMDT:
		c.onMDT = true
	default:
		if pattern&patternReleased != 0 {
			return c, errors.New("the file has been released to an archive")
		}
		return c, fmt.Errorf("unknown striping pattern %#x", pattern)
	}
	return c, nil
}

func (c component) check() error {
	if c.start > c.end || c.size%granule != 0 || c.count > maxCount && c.count < allOSTsWide {
		return errMalformed
	}
	return nil
}

type entry struct {
	mirror, flags uint32
	start, end    int64
	body          []byte
}

func parseComposite(b []byte) (lov, error) {
	size, n := int(le.Uint32(b[4:])), int(le.Uint16(b[14:]))
	if size > len(b) || n == 0 || sizeComposite+n*sizeEntry > size {
		return lov{}, errMalformed
	}
	var mirrors [][]entry
	var last entry
	for i := range n {
		r := b[sizeComposite+i*sizeEntry:]
		at, length := int(le.Uint32(r[24:])), int(le.Uint32(r[28:]))
		if at+length > size {
			return lov{}, errMalformed
		}
		e := entry{le.Uint32(r) >> 16 & 0x7FFF, le.Uint32(r[4:]), offset(r[8:]), offset(r[16:]), b[at : at+length]}
		// A directory's default may have no ids, but each of its mirrors starts again at 0.
		if i == 0 || e.mirror != last.mirror || e.start == 0 && last.end > 0 {
			mirrors = append(mirrors, nil)
		}
		mirrors[len(mirrors)-1], last = append(mirrors[len(mirrors)-1], e), e
	}
	written := slices.MaxFunc(mirrors, func(a, b []entry) int { return preference(a) - preference(b) })
	components, err := parseMirror(written)
	return lov{components, len(mirrors)}, err
}

func offset(b []byte) int64 { return int64(min(le.Uint64(b), endOfFile)) }

func preference(mirror []entry) int {
	var flags uint32
	for _, e := range mirror {
		flags |= e.flags
	}
	switch {
	case flags&(flagStale|flagParity) != 0:
		return 0
	case flags&flagPreferWrite == 0:
		return 1
	}
	return 2
}

func parseMirror(entries []entry) ([]component, error) {
	var components []component
	var end int64
	for _, e := range entries {
		if e.start != end || e.end < e.start {
			return nil, errMalformed
		}
		end = e.end
		if e.flags&flagExtension != 0 {
			// The component before grows into this range. The size here is its step, not a stripe's.
			if len(components) == 0 {
				return nil, errMalformed
			}
			components[len(components)-1].end = end
			continue
		}
		c, err := parseBody(e.body)
		if err == nil {
			c.start, c.end, c.instantiated = e.start, e.end, c.instantiated && e.flags&flagInstantiated != 0
			err = c.check()
		}
		if err != nil {
			return nil, err
		}
		components = append(components, c)
	}
	if components = slices.DeleteFunc(components, func(c component) bool { return c.start == c.end }); len(components) == 0 {
		return nil, errMalformed
	}
	return components, nil
}

// encode makes a request: a plain one for a single component, else a composite.
func encode(components []component) []byte {
	if len(components) == 1 {
		return components[0].appendBody(nil)
	}
	b := make([]byte, sizeComposite+len(components)*sizeEntry)
	for i, c := range components {
		at := len(b)
		b = c.appendBody(b)
		r := b[sizeComposite+i*sizeEntry:]
		le.PutUint64(r[8:], uint64(c.start))
		le.PutUint64(r[16:], uint64(c.end))
		if c.end == endOfFile {
			le.PutUint64(r[16:], math.MaxUint64)
		}
		le.PutUint32(r[24:], uint32(at))
		le.PutUint32(r[28:], uint32(len(b)-at))
	}
	le.PutUint32(b, magicComposite)
	le.PutUint32(b[4:], uint32(len(b)))
	le.PutUint16(b[14:], uint16(len(components)))
	return b
}

func (c component) appendBody(b []byte) []byte {
	var body [sizeV3]byte
	magic, size, pattern := uint32(magicV1), sizeV1, uint32(patternRAID0)
	if c.pool != "" {
		magic, size = magicV3, sizeV3
	}
	if c.overstriped {
		pattern |= patternOverstriped
	} else if c.onMDT {
		pattern = patternMDT
	}
	le.PutUint32(body[:], magic)
	le.PutUint32(body[4:], pattern)
	le.PutUint32(body[24:], uint32(c.size))
	le.PutUint16(body[28:], uint16(c.count))
	le.PutUint16(body[30:], anyOST)
	copy(body[sizeV1:sizeV1+maxPoolName], c.pool)
	return append(b, body[:size]...)
}
