package rules

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/glob"
)

// The limits of a rules file.
const (
	maxFileSize    = 4 << 20
	maxValues      = 2 * maxFileSize
	maxKeys        = 1 << 14
	maxArrays      = 256
	maxPattern     = 512
	maxGlobs       = 1 << 20
	maxSharedRanks = 1 << 22 // each node keeps a table of where their blocks start
)

// Load reads a rules file, taking ${VAR} from the environment.
func Load(path string) (*Rules, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, exit.Errorf(exit.Usage, "cannot read the rules: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return nil, exit.Errorf(exit.Usage, "cannot read the rules: %w", err)
	}
	r, err := Parse(text, os.LookupEnv)
	if err != nil {
		return nil, fmt.Errorf("rules file %s: %w", path, err)
	}
	return r, nil
}

// Parse reads the text of a rules file. Its errors name the key and the cause, and carry exit.Usage.
func Parse(text []byte, lookup func(string) (string, bool)) (*Rules, error) {
	r, err := parse(text, lookup)
	if err != nil {
		return nil, exit.Errorf(exit.Usage, "%w", err)
	}
	return r, nil
}

func parse(text []byte, lookup func(string) (string, bool)) (*Rules, error) {
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("larger than the limit of %d bytes", maxFileSize)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, err
	}
	text = plainSpaces(text)
	if keys := countKeys(text); keys > maxKeys {
		return nil, fmt.Errorf("there are %d keys; the limit is %d", keys, maxKeys)
	}
	top := table{source: &source{lookup: lookup}}
	if err := toml.Unmarshal(text, &top.values); err != nil {
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := syntax.Position()
			lines := bytes.Split(text, []byte("\n"))
			return nil, fmt.Errorf("line %d, %.100q: %w", line, bytes.TrimSpace(lines[min(max(line, 1), len(lines))-1]), err)
		}
		return nil, err
	}
	top.allow("passthrough", "keep_previous", "array")
	passthrough, globCost := top.globs("passthrough")
	keepPrevious, keepCost := top.globs("keep_previous")
	r := &Rules{passthrough: passthrough, keepPrevious: keepPrevious}
	if globCost*keepCost > maxComparisons {
		top.fail("keep_previous", "the globs are too long to be compared with those of passthrough")
	}
	for _, text := range r.keepPrevious {
		if top.err == nil && globbed(r.passthrough, text) {
			top.fail("keep_previous", "%q is under passthrough too, and lexfs cannot tell when such a file is whole", text)
		}
	}
	arrays, ok := top.values["array"].([]any)
	if !ok && top.has("array") {
		top.fail("array", "begin each rule with [[array]], in double brackets")
	}
	if len(arrays) > maxArrays {
		top.fail("array", "there are %d rules; the limit is %d", len(arrays), maxArrays)
	}
	if top.err != nil {
		return nil, top.err
	}
	for i, value := range arrays {
		values, _ := value.(map[string]any)
		a, err := parseArray(&table{values: values, source: top.source})
		if err != nil {
			return nil, fmt.Errorf("array %d: %w", i+1, err)
		}
		r.Arrays = append(r.Arrays, a)
	}
	r.byFile = slices.Clone(r.Arrays)
	slices.SortStableFunc(r.byFile, func(a, b *Array) int { return len(b.File.with(nil)) - len(a.File.with(nil)) })
	return r, r.checkOverlaps(globCost)
}

// globs returns a list of globs and what matching them costs. It returns none if any is at fault, since that
// one might take very long to match.
func (t *table) globs(key string) (globs []string, total int) {
	globs = t.texts(key)
	for _, text := range globs {
		cost, err := glob.Check(text)
		if total += cost; err != nil {
			t.fail(key, "%v", err)
		} else if text == "" || text[0] == '/' {
			t.fail(key, "%q is not a glob relative to the mount", text)
		}
	}
	if total > maxGlobs {
		t.fail(key, "the globs have more than the limit of %d bytes, with every choice in braces written out", maxGlobs)
	}
	if t.err != nil {
		return nil, 0
	}
	return globs, total
}

func parseArray(t *table) (*Array, error) {
	for _, key := range []string{"passthrough", "keep_previous"} {
		if t.has(key) {
			t.fail(key, "must come before the first [[array]]")
		}
	}
	t.allow("blocks", "file", "global", "grid", "element", "order", "rank_order", "cuts", "halo", "edge", "offset",
		"swap", "records", "subrecord", "marker_order", "prefix", "prefix_portable", "first_rank", "name", "dtype", "header", "part")
	t.require("blocks", "file", "grid")
	a := &Array{PrefixPortable: t.boolean("prefix_portable")}
	// A placeholder that is limited to digits in one place is so in all.
	digits := append(t.pattern("blocks", nil).digitNames(), t.pattern("file", nil).digitNames()...)
	a.Blocks, a.File = t.pattern("blocks", digits), t.pattern("file", digits)
	spec := geometry.Spec{
		Grid: t.dimensions("grid"), Order: t.order("order"), RankOrder: t.order("rank_order"), FirstRank: t.integer("first_rank"),
		Offset: t.size("offset"), Subrecord: t.size("subrecord"), Listed: t.has("part"),
	}
	if spec.Listed {
		spec.Parts = listedParts(t, spec)
	} else {
		spec.Parts = soleParts(t)
	}
	if t.has("header") {
		spec.Npy = t.choice("header", t.text("header"), "npy") == "npy"
	}
	if t.has("marker_order") {
		spec.BigMarkers = t.choice("marker_order", t.text("marker_order"), "little", "big") == "big"
	}
	if t.err != nil {
		return nil, t.err
	}
	var err error
	if a.Array, err = geometry.New(spec); err != nil {
		return nil, err
	}
	return a, a.checkPlaceholders()
}

func (a *Array) checkPlaceholders() error {
	for _, p := range a.File.tokens {
		if isNumber(p.name) {
			return fmt.Errorf("file: cannot hold {%s}, since all blocks go into one file", p.name)
		}
		if p.name != "" && !a.Blocks.has(p.name) {
			return fmt.Errorf("file: {%s} is not in blocks, so nothing gives it a value", p.name)
		}
	}
	for _, p := range a.Blocks.tokens {
		switch d := slices.Index(coordinates, p.name); {
		case d >= len(a.Grid):
			return fmt.Errorf("blocks: {%s} is coordinate %d but grid has only %d dimensions", p.name, d+1, len(a.Grid))
		case d >= 0 && a.Blocks.has("rank"):
			return fmt.Errorf("blocks: has both {rank} and the coordinate {%s}; use one or the other", p.name)
		case p.name != "" && !isNumber(p.name) && !a.File.has(p.name):
			return fmt.Errorf("file: lacks {%s}, which is in blocks, so different checkpoints would land in one file", p.name)
		case p.exact && isNumber(p.name):
			count := a.Ranks()
			if d >= 0 {
				count = a.Grid[d]
			}
			if last := fmt.Sprint(count - 1 + a.FirstRank); len(last) > p.width {
				return fmt.Errorf("blocks: {%s} runs to %s, and only its width of %d separates it from the placeholder beside it", p.name, last, p.width)
			}
		}
	}
	if a.Shared() {
		if a.Ranks() > maxSharedRanks {
			return fmt.Errorf("grid: is too large: the limit is %d ranks for one shared file of blocks", maxSharedRanks)
		}
		return nil
	}
	for d, blocks := range a.Grid {
		if blocks > 1 && !a.Blocks.has("rank") && (d >= len(coordinates) || !a.Blocks.has(coordinates[d])) {
			return fmt.Errorf("blocks: has no coordinate for dimension %d, which grid splits in %d; use {rank}, or {%s} for the first four",
				d+1, blocks, strings.Join(coordinates, "}, {"))
		}
	}
	return nil
}

// plainSpaces replaces the line ends and no-break spaces that come with pasted text, except in quotes.
func plainSpaces(text []byte) []byte {
	plain := make([]byte, 0, len(text))
	var quote rune
	for len(text) > 0 {
		r, n := utf8.DecodeRune(text)
		next := text[:n]
		switch {
		case r == '\n' || r == '\r':
			if quote = 0; r == '\r' && !bytes.HasPrefix(text, []byte("\r\n")) {
				next = []byte("\n")
			}
		case quote == 0 && (r == '"' || r == '\''):
			quote = r
		case r == quote:
			quote = 0
		case quote == 0 && r == '\u00a0':
			next = []byte(" ")
		}
		plain, text = append(plain, next...), text[n:]
	}
	return plain
}

// countKeys is cheap, while the decoder's time grows with the square of the keys in a table.
func countKeys(text []byte) (keys int) {
	var count func(n *unstable.Node)
	count = func(n *unstable.Node) {
		if n.Kind == unstable.Key {
			keys++
		}
		for children := n.Children(); children.Next(); {
			count(children.Node())
		}
	}
	var p unstable.Parser
	for p.Reset(text); p.NextExpression(); { // the decoder reports any mistake of syntax
		count(p.Expression())
	}
	return keys
}
