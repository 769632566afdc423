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

// Ignore leaves files, or a range of their bytes, out of the comparison.
type Ignore struct {
	Text           string // as typed
	glob           string
	offset, length int64 // length 0 is the whole file
}

// A colon may be part of a name. It begins a range if a number follows.
var withRange = regexp.MustCompile(`(?s)^(.*):(\s*-?\d[^:/*?]*)$`)

// ParseIgnore reads GLOB or GLOB:OFFSET+LEN.
func ParseIgnore(text string) (Ignore, error) {
	i := Ignore{Text: text, glob: text}
	if parts := withRange.FindStringSubmatch(text); parts != nil {
		from, count, _ := strings.Cut(parts[2], "+")
		offset, err1 := parseOffset(from)
		length, err2 := parseOffset(count)
		if cmp.Or(err1, err2) != nil || length == 0 || offset > math.MaxInt64-length {
			return i, errors.New("a range is OFFSET+LEN, such as out.dat:64+24; write a colon in a name as [:]")
		}
		i.glob, i.offset, i.length = parts[1], offset, length
	}
	if i.glob = path.Clean(strings.TrimSpace(i.glob)); i.glob == "." || path.IsAbs(i.glob) || !doublestar.ValidatePattern(i.glob) {
		return i, fmt.Errorf("%q is not a pattern for names within the job's directory", text)
	}
	return i, nil
}

func parseOffset(text string) (int64, error) {
	if digits, ok := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "0x"); ok {
		n, err := strconv.ParseUint(digits, 16, 63)
		return int64(n), err
	}
	return size.Parse(text)
}

var literally = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, "{", `\{`, "}", `\}`, ":", "[:]")

// AsIgnore is the text that ParseIgnore takes to leave this difference out.
func (d Difference) AsIgnore() string {
	if d.Length == 0 {
		return literally.Replace(d.Path)
	}
	return fmt.Sprintf("%s:%d+%d", literally.Replace(d.Path), d.Offset, d.Length)
}

// Matches reports whether the pattern names a file or a directory above it. One without a slash
// applies at any depth.
func (i Ignore) Matches(name string) bool {
	for ; name != "."; name = path.Dir(name) {
		if doublestar.MatchUnvalidated(i.glob, name) || doublestar.MatchUnvalidated(i.glob, path.Base(name)) {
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

// mask clears the ignored bytes of p, which lies at off in the named file.
func mask(ignores []Ignore, name string, p []byte, off int64) {
	for _, i := range ignores {
		if from, to := max(i.offset-off, 0), min(i.offset+i.length-off, int64(len(p))); from < to && i.Matches(name) {
			clear(p[from:to])
		}
	}
}
