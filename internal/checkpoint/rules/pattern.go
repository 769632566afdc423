package rules

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const maxPlaceholders = 16

// coordinates are the placeholders for the first dimensions of the grid.
var coordinates = []string{"i", "j", "k", "l"}

var placeholder = regexp.MustCompile(`^\{\s*([A-Za-z_]\w*)\s*(?::(\d{1,2}d?|d))?\s*\}`)

// A Pattern is a path with placeholders.
type Pattern struct {
	text   string
	tokens []token
	// Placeholders may share out a name's text in several ways. In the first, which counts, each takes as
	// little as it can. In the last each takes as much, and a name for which the two differ is ambiguous.
	first, last *regexp.Regexp
	dirs        []Pattern // each element but the last
}

// A token is literal text or one placeholder.
type token struct {
	literal, name string
	digits        bool // it matches nothing else
	width         int  // of a number in names that lexfs makes up
	exact         bool // only its width tells it from the placeholder that it touches
}

// isNumber reports whether a placeholder says which block a name is.
func isNumber(name string) bool { return name == "rank" || slices.Contains(coordinates, name) }

// parsePattern limits the placeholders named in digits to digits, as if they had :d.
func parsePattern(text string, digits []string) (Pattern, error) {
	text = strings.TrimPrefix(text, "./")
	if text == "." || !fs.ValidPath(text) || strings.ContainsRune(text, 0) {
		return Pattern{}, fmt.Errorf("%q must be a path relative to the mount, with no empty, . or .. element", text)
	}
	if hidden(text) {
		return Pattern{}, fmt.Errorf("names that begin with %s are lexfs's own", hiddenPrefix)
	}
	p, err := compile(text, digits)
	elements := strings.Split(text, "/")
	for i := 0; i < len(elements)-1 && err == nil; i++ {
		var dir Pattern
		dir, err = compile(elements[i], digits)
		p.dirs = append(p.dirs, dir)
	}
	return p, err
}

func compile(text string, digits []string) (p Pattern, err error) {
	p.text = text
	if strings.Count(text, "{") > maxPlaceholders {
		return Pattern{}, fmt.Errorf("has more than the limit of %d placeholders", maxPlaceholders)
	}
	for rest := text; rest != ""; {
		next, n, err := parseToken(rest)
		if err != nil {
			return Pattern{}, fmt.Errorf("in %q, %w", text, err)
		}
		next.digits = next.digits || slices.Contains(digits, next.name)
		p.tokens, rest = append(p.tokens, next), rest[n:]
	}
	if err := p.fixWidths(); err != nil {
		return Pattern{}, fmt.Errorf("in %q, %w", text, err)
	}
	first, last := "^", "^"
	for i := range p.tokens {
		least, most := p.expressions(i)
		first, last = first+least, last+most
	}
	if p.first, err = regexp.Compile(first + "$"); err == nil {
		p.last, err = regexp.Compile(last + "$")
	}
	return p, err
}

// fixWidths makes widths exact where placeholders touch. One of each run can do without.
func (p Pattern) fixWidths() error {
	for rest := p.tokens; len(rest) > 0; {
		n := slices.IndexFunc(rest, func(t token) bool { return t.name == "" })
		if n < 0 {
			n = len(rest)
		}
		run := rest[:n]
		rest = rest[min(n+1, len(rest)):]
		free := max(0, slices.IndexFunc(run, func(t token) bool { return t.width == 0 }))
		afterNumber := false
		for i := range run {
			t := &run[i]
			if t.exact = t.width > 0 && i != free; t.exact {
				continue
			}
			if t.digits && afterNumber {
				return fmt.Errorf("nothing separates {%s} from the number before it; give its width, as in {%[1]s:03}", t.name)
			}
			afterNumber = t.digits
		}
	}
	return nil
}

// expressions returns a token's share of the first and last regular expressions.
func (p Pattern) expressions(i int) (least, most string) {
	loose := func(i int) bool { return i >= 0 && i < len(p.tokens) && p.tokens[i].digits && !p.tokens[i].exact }
	switch t := p.tokens[i]; {
	case t.name == "":
		least = regexp.QuoteMeta(t.literal)
	case t.exact && t.digits:
		least = fmt.Sprintf(`(\d{%d})`, t.width)
	case t.exact:
		least = fmt.Sprintf(`([^/]{%d})`, t.width)
	case t.digits:
		least = `(\d+)`
	// Text that touches a number must not do so with a digit, which could belong to either.
	case loose(i-1) && loose(i+1):
		return `([^/]+?)`, `([^/\d](?:[^/]*[^/\d])?)`
	case loose(i - 1):
		return `([^/]+?)`, `([^/\d][^/]*)`
	case loose(i + 1):
		return `([^/]+?)`, `([^/]*[^/\d])`
	default:
		return `([^/]+?)`, `([^/]+)`
	}
	return least, least
}

func parseToken(text string) (token, int, error) {
	if n := strings.IndexAny(text+"{", "{}"); n > 0 {
		return token{literal: text[:n]}, n, nil
	}
	m := placeholder.FindStringSubmatch(text)
	if m == nil {
		return token{}, 0, errors.New("a brace is not part of a placeholder such as {rank}, {step} or {step:d}")
	}
	t := token{name: m[1]}
	if strings.EqualFold(t.name, "rank") {
		t.name = "rank"
	}
	width, digits := strings.CutSuffix(m[2], "d")
	t.width, _ = strconv.Atoi(width) // two digits at most, or none
	t.digits = digits || isNumber(t.name)
	return t, len(m[0]), nil
}

func (p Pattern) String() string { return p.text }

func (p Pattern) has(name string) bool {
	return slices.ContainsFunc(p.tokens, func(t token) bool { return t.name == name })
}

// digitNames lists the placeholders that are limited to digits.
func (p Pattern) digitNames() (names []string) {
	for _, t := range p.tokens {
		if t.digits {
			names = append(names, t.name)
		}
	}
	return names
}

// ends returns the literal text before the first placeholder and after the last.
func (p Pattern) ends() (head, tail string) {
	return p.tokens[0].literal, p.tokens[len(p.tokens)-1].literal
}

// match returns the text of each placeholder.
func (p Pattern) match(path string) (map[string]string, bool) {
	if head, tail := p.ends(); !strings.HasPrefix(path, head) || !strings.HasSuffix(path, tail) {
		return nil, false
	}
	return p.values(p.first.FindStringSubmatch(path))
}

// values names the groups of a match. A placeholder that appears twice must have the same value twice.
func (p Pattern) values(groups []string) (map[string]string, bool) {
	if groups == nil {
		return nil, false
	}
	values := map[string]string{}
	for _, t := range p.tokens {
		if t.name == "" {
			continue
		}
		groups = groups[1:]
		if before, ok := values[t.name]; ok && before != groups[0] &&
			(!isNumber(t.name) || strings.TrimLeft(before, "0") != strings.TrimLeft(groups[0], "0")) {
			return nil, false
		}
		values[t.name] = groups[0]
	}
	return values, true
}

// matchDir is match for the directory that holds the pattern's names.
func (p Pattern) matchDir(dir string) (map[string]string, bool) {
	elements := strings.Split(dir, "/")
	if dir == "." {
		elements = nil
	}
	if len(elements) != len(p.dirs) {
		return nil, false
	}
	values := map[string]string{}
	for i, element := range elements {
		more, ok := p.dirs[i].match(element)
		if !ok {
			return nil, false
		}
		maps.Copy(values, more)
	}
	return values, true
}

// expand returns the one name that values make of the pattern, or else those of names that it matches.
func (p Pattern) expand(values map[string]string, names func() []string) []string {
	if !slices.ContainsFunc(p.tokens, func(t token) bool { return t.name != "" && values[t.name] == "" }) {
		return []string{p.with(values)}
	}
	return slices.DeleteFunc(names(), func(name string) bool { return !p.first.MatchString(name) })
}

func (p Pattern) fill(value func(token) string) string {
	var b strings.Builder
	for _, t := range p.tokens {
		if t.name == "" {
			b.WriteString(t.literal)
		} else {
			b.WriteString(value(t))
		}
	}
	return b.String()
}

func (p Pattern) with(values map[string]string) string {
	return p.fill(func(t token) string { return values[t.name] })
}

// sample is a typical name that the pattern matches.
func (p Pattern) sample() string {
	return p.fill(func(t token) string { return strings.Repeat("1", p.widthOf(t.name)) })
}

// widthOf is the fewest bytes that a placeholder can have.
func (p Pattern) widthOf(name string) int {
	if i := slices.IndexFunc(p.tokens, func(t token) bool { return t.name == name && t.exact }); i >= 0 {
		return p.tokens[i].width
	}
	return 1
}
