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

// coordinates are the placeholders for the first dimensions of the grid.
var coordinates = []string{"i", "j", "k", "l"}

var placeholder = regexp.MustCompile(`^\{\s*([A-Za-z_]\w*)\s*(?::(\d{1,2})d?)?\s*\}`)

// A Pattern is a path with placeholders.
type Pattern struct {
	text   string
	parts  []part
	regexp *regexp.Regexp
	dirs   []Pattern // each element but the last
}

// A part is literal text or one placeholder.
type part struct {
	literal, name string
	digits        int // the width of a number in names that lexfs makes up
}

func isNumber(name string) bool { return name == "rank" || slices.Contains(coordinates, name) }

func parsePattern(text string) (Pattern, error) {
	text = strings.TrimPrefix(text, "./")
	if text == "." || !fs.ValidPath(text) || strings.ContainsRune(text, 0) {
		return Pattern{}, fmt.Errorf("%q must be a path relative to the mount, with no empty, . or .. element", text)
	}
	if hidden(text) {
		return Pattern{}, fmt.Errorf("names that begin with %s are lexfs's own", hiddenPrefix)
	}
	p, err := compile(text)
	elements := strings.Split(text, "/")
	for i := 0; i < len(elements)-1 && err == nil; i++ {
		var dir Pattern
		dir, err = compile(elements[i])
		p.dirs = append(p.dirs, dir)
	}
	return p, err
}

func compile(text string) (Pattern, error) {
	p := Pattern{text: text}
	expr := "^"
	for rest := text; rest != ""; {
		next, n, err := parsePart(rest)
		if err != nil {
			return Pattern{}, fmt.Errorf("in %q, %w", text, err)
		}
		switch {
		case next.name == "":
			expr += regexp.QuoteMeta(next.literal)
		case !isNumber(next.name):
			expr += `([^/]+?)`
		case len(p.parts) > 0 && isNumber(p.parts[len(p.parts)-1].name):
			// Only fixed widths can tell two numbers apart.
			if next.digits == 0 {
				return Pattern{}, fmt.Errorf("in %q, nothing separates {%s} from the number before it; give its width, as in {%[2]s:03}", text, next.name)
			}
			expr += fmt.Sprintf(`(\d{%d})`, next.digits)
		default:
			expr += `(\d+)`
		}
		p.parts, rest = append(p.parts, next), rest[n:]
	}
	var err error
	p.regexp, err = regexp.Compile(expr + "$")
	return p, err
}

func parsePart(text string) (part, int, error) {
	if n := strings.IndexAny(text+"{", "{}"); n > 0 {
		return part{literal: text[:n]}, n, nil
	}
	m := placeholder.FindStringSubmatch(text)
	if m == nil {
		return part{}, 0, errors.New("a brace is not part of a placeholder such as {rank} or {step}")
	}
	p := part{name: m[1]}
	if strings.EqualFold(p.name, "rank") {
		p.name = "rank"
	}
	if m[2] != "" {
		p.digits, _ = strconv.Atoi(m[2]) // two digits at most
	}
	return p, len(m[0]), nil
}

func (p Pattern) String() string { return p.text }

func (p Pattern) has(name string) bool {
	return slices.ContainsFunc(p.parts, func(q part) bool { return q.name == name })
}

// match returns the text of each placeholder. One that appears twice must have the same value twice.
func (p Pattern) match(path string) (map[string]string, bool) {
	groups := p.regexp.FindStringSubmatch(path)
	if groups == nil {
		return nil, false
	}
	values := map[string]string{}
	for _, part := range p.parts {
		if part.name == "" {
			continue
		}
		groups = groups[1:]
		if before, ok := values[part.name]; ok && before != groups[0] &&
			(!isNumber(part.name) || strings.TrimLeft(before, "0") != strings.TrimLeft(groups[0], "0")) {
			return nil, false
		}
		values[part.name] = groups[0]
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
	if !slices.ContainsFunc(p.parts, func(q part) bool { return q.name != "" && values[q.name] == "" }) {
		return []string{p.fill(func(q part) string { return values[q.name] })}
	}
	return slices.DeleteFunc(names(), func(name string) bool { return !p.regexp.MatchString(name) })
}

func (p Pattern) fill(value func(part) string) string {
	var b strings.Builder
	for _, part := range p.parts {
		if part.name == "" {
			b.WriteString(part.literal)
		} else {
			b.WriteString(value(part))
		}
	}
	return b.String()
}

// sample is a typical name that the pattern matches.
func (p Pattern) sample() string { return p.fill(func(part) string { return "1" }) }

// A step matches one byte of a name: a given one, any digit, or anything but a slash.
type step struct {
	literal      byte
	digit, other bool
}

func (s step) takes(c byte) bool {
	return c == s.literal || s.digit && '0' <= c && c <= '9' || s.other && c != '/'
}

func (p Pattern) steps() []step {
	var steps []step
	for _, part := range p.parts {
		if part.name != "" {
			steps = append(steps, step{literal: '1', digit: true, other: !isNumber(part.name)})
		}
		for i := range len(part.literal) {
			steps = append(steps, step{literal: part.literal[i]})
		}
	}
	return steps
}

// overlap returns a shortest name that both patterns match, by a breadth-first search of the pairs of
// places that one name can reach in them.
func overlap(p, q Pattern) (string, bool) {
	a, b := p.steps(), q.steps()
	// moves lists the steps that can take a byte after done steps: the next, or a placeholder's again.
	moves := func(steps []step, done int) []int {
		var next []int
		if done < len(steps) {
			next = append(next, done)
		}
		if done > 0 && steps[done-1].digit {
			next = append(next, done-1)
		}
		return next
	}
	type place struct{ a, b int }
	names := map[place]string{{}: ""}
	for queue := []place{{}}; len(queue) > 0; queue = queue[1:] {
		from := queue[0]
		for _, i := range moves(a, from.a) {
			for _, j := range moves(b, from.b) {
				to, c := place{i + 1, j + 1}, a[i].literal
				if !b[j].takes(c) {
					c = b[j].literal
				}
				if _, seen := names[to]; !seen && a[i].takes(c) {
					names[to] = names[from] + string([]byte{c})
					queue = append(queue, to)
				}
			}
		}
	}
	name, ok := names[place{len(a), len(b)}]
	return name, ok
}
