package compare

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lexfs/lexfs/internal/size"
)

// Pattern chooses files in the job's directory.
type Pattern struct {
	Text string // the whole flag, as typed
	glob string
}

func newPattern(text, glob string) (Pattern, error) {
	p := Pattern{text, path.Clean(strings.TrimSpace(glob))}
	if p.glob == "." || path.IsAbs(p.glob) || !doublestar.ValidatePattern(p.glob) {
		return p, fmt.Errorf("%q is not a pattern for names within the job's directory", glob)
	}
	return p, nil
}

// Ignore leaves files, or a range of their bytes, out of the comparison.
type Ignore struct {
	Pattern
	offset, length int64 // length 0 is the whole file
}

// A colon may be part of a name. It begins a range if a number follows.
var withRange = regexp.MustCompile(`(?s)^(.*):(\s*-?\d[^:/*?]*)$`)

// ParseIgnore reads GLOB or GLOB:OFFSET+LEN.
func ParseIgnore(text string) (i Ignore, err error) {
	glob := text
	if parts := withRange.FindStringSubmatch(text); parts != nil {
		from, count, _ := strings.Cut(parts[2], "+")
		offset, err1 := parseOffset(from)
		length, err2 := parseOffset(count)
		if cmp.Or(err1, err2) != nil || length == 0 || offset > math.MaxInt64-length {
			return i, errors.New("a range is OFFSET+LEN, such as out.dat:64+24; write a colon in a name as [:]")
		}
		glob, i.offset, i.length = parts[1], offset, length
	}
	i.Pattern, err = newPattern(text, glob)
	return i, err
}

func parseOffset(text string) (int64, error) {
	if digits, ok := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "0x"); ok {
		n, err := strconv.ParseUint(digits, 16, 63)
		return int64(n), err
	}
	return size.Parse(text)
}

var literally = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, "{", `\{`, "}", `\}`, ":", "[:]")

// AsIgnores are the texts that ParseIgnore takes to leave this difference out: each of its ranges, or else
// the whole file.
func (d Difference) AsIgnores() (texts []string) {
	glob := literally.Replace(d.Path)
	for _, r := range d.Ranges {
		texts = append(texts, fmt.Sprintf("%s:%d+%d", glob, r.Offset, r.Length))
	}
	if texts == nil {
		return []string{glob}
	}
	return texts
}

// Matches reports whether the pattern names a file or a directory above it. One without a slash
// applies at any depth.
func (p Pattern) Matches(name string) bool {
	for ; name != "."; name = path.Dir(name) {
		if doublestar.MatchUnvalidated(p.glob, name) || doublestar.MatchUnvalidated(p.glob, path.Base(name)) {
			return true
		}
	}
	return false
}

func ignoresAll(ignores []Ignore, name string) bool {
	for _, i := range ignores {
		if i.length == 0 && i.Matches(name) {
			return true
		}
	}
	return false
}

// markIgnored marks those that are left out among some bytes at off of the named file.
func markIgnored(ignores []Ignore, name string, kinds []byte, off int64) {
	for _, i := range ignores {
		if from, to := max(i.offset-off, 0), min(i.offset+i.length-off, int64(len(kinds))); from < to && i.Matches(name) {
			mark(kinds[from:to], ignored)
		}
	}
}
