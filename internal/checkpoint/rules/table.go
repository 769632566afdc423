package rules

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/size"
)

var (
	variable  = regexp.MustCompile(`\$\{[^}]*\}`)
	separator = regexp.MustCompile(`\s*[.,xX×]\s*|\s+`)
)

// A table gives typed values for the keys of a TOML table. An absent key gives the zero value, and the
// first error is kept.
type table struct {
	values map[string]any
	*source
	err error
}

// A source is what all the tables of a file share.
type source struct {
	lookup func(string) (string, bool) // for ${VAR}
	read   int                         // bytes of values so far
}

// count reports whether so many more bytes of values are within the limit. The file's size does not bound
// them, since variables bring more, and a rule's own keys are read again for each part.
func (t *table) count(key string, bytes int) bool {
	if t.read += bytes; t.read > maxValues {
		t.fail(key, "the values have more than the limit of %d bytes, with variables filled in and a rule's keys repeated for each part", maxValues)
	}
	return t.read <= maxValues
}

func (t *table) fail(key, format string, args ...any) {
	if t.err == nil {
		t.err = fmt.Errorf("%.100s: %.1000s", key, fmt.Sprintf(format, args...))
	}
}

func (t *table) has(key string) bool { return t.values[key] != nil }

func (t *table) allow(keys ...string) {
	for _, key := range slices.Sorted(maps.Keys(t.values)) {
		if !slices.Contains(keys, key) {
			t.fail(fmt.Sprintf("unknown key %q", key), "the keys here are %s", strings.Join(keys, ", "))
		}
	}
}

func (t *table) require(keys ...string) {
	for _, key := range keys {
		if !t.has(key) {
			t.fail(key, "is missing")
		}
	}
}

func (t *table) expand(key string, value any) string {
	text, ok := value.(string)
	if !ok && value != nil {
		t.fail(key, "%v is not a string in quotes", value)
	}
	if !t.count(key, len(text)) {
		return ""
	}
	return strings.TrimSpace(variable.ReplaceAllStringFunc(text, func(reference string) string {
		value, ok := t.lookup(reference[2 : len(reference)-1])
		if !ok {
			t.fail(key, "%s is not set in the environment", reference)
		}
		if !t.count(key, len(value)) {
			return ""
		}
		return value
	}))
}

func (t *table) text(key string) string { return t.expand(key, t.values[key]) }

// texts takes a list of strings, or one.
func (t *table) texts(key string) []string {
	list, ok := t.values[key].([]any)
	if !ok && t.has(key) {
		list = []any{t.values[key]}
	}
	var texts []string
	for _, value := range list {
		texts = append(texts, t.expand(key, value))
	}
	return texts
}

func (t *table) choice(key, text string, choices ...string) string {
	choice := strings.ToLower(text)
	if !slices.Contains(choices, choice) {
		t.fail(key, "is %q; it must be one of %s", text, strings.Join(choices, ", "))
	}
	return choice
}

func (t *table) order(key string) geometry.Order {
	if !t.has(key) {
		t.fail(key, `is missing, and has no default because a wrong guess scrambles the file: "fortran" runs through the first dimension fastest, "c" through the last`)
	}
	if t.choice(key, t.text(key), "fortran", "f", "c") == "c" {
		return geometry.C
	}
	return geometry.Fortran
}

func (t *table) boolean(key string) bool {
	if value, ok := t.values[key].(bool); ok || !t.has(key) {
		return value
	}
	return t.choice(key, t.expand(key, fmt.Sprint(t.values[key])), "true", "false") == "true"
}

func (t *table) pattern(key string, digits []string) Pattern {
	text := t.text(key)
	if len(text) > maxPattern {
		t.fail(key, "is longer than %d bytes", maxPattern)
		return Pattern{}
	}
	p, err := parsePattern(text, digits)
	if err != nil {
		t.fail(key, "%v", err)
	}
	return p
}

func (t *table) integer(key string) int64 { return t.number(key, t.values[key]) }

func (t *table) number(key string, value any) int64 {
	switch value := value.(type) {
	case nil:
		return 0
	case int64:
		t.count(key, 2) // a digit and a comma
		return value
	case string:
		text := t.expand(key, value)
		n, err := strconv.ParseInt(text, 10, 64)
		if errors.Is(err, strconv.ErrRange) {
			t.fail(key, "%s overflows 64 bits", text)
		} else if err != nil {
			t.fail(key, "%q is not a whole number", text)
		}
		return n
	}
	t.fail(key, `%v is not a whole number; write dimensions as [4, 4] or in quotes as "4.4"`, value)
	return 0
}

func (t *table) size(key string) int64 {
	if _, ok := t.values[key].(string); !ok {
		return t.integer(key)
	}
	n, err := size.Parse(t.text(key))
	if err != nil {
		t.fail(key, "%v", err)
	}
	return n
}

func (t *table) dimensions(key string) []int64 { return t.numbers(key, t.values[key]) }

// numbers takes a list, one number, or a string such as "4.4.8". A string in a list may hold several.
func (t *table) numbers(key string, value any) []int64 {
	if value == nil {
		return nil
	}
	list, ok := value.([]any)
	if !ok {
		list = []any{value}
	}
	numbers := []int64{}
	for _, item := range list {
		if _, ok := item.(string); !ok {
			numbers = append(numbers, t.number(key, item))
			continue
		}
		for _, field := range separator.Split(strings.Trim(t.expand(key, item), "[] "), -1) {
			numbers = append(numbers, t.number(key, field))
		}
	}
	return numbers
}

func (t *table) cuts(key string) [][]int64 {
	list, ok := t.values[key].([]any)
	if !ok && t.has(key) {
		t.fail(key, "must hold a list of block lengths for each dimension, such as [[3, 5], [4, 4]]")
	}
	var cuts [][]int64
	for _, item := range list {
		cuts = append(cuts, t.numbers(key, item))
	}
	return cuts
}
