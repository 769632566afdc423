package mountctl

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/shuffle"
)

// These keep a verdict within one message.
const (
	maxFailures = 100
	maxCause    = 2000
)

// A verdict is what has gone wrong in a job. The zero value says that nothing has.
type verdict struct {
	Dead     []int             // ascending
	Failures []shuffle.Failure // one for each file; one without a path is a node's own
	More     bool              // there were too many failures to list
}

func (v *verdict) bad() bool { return len(v.Dead)+len(v.Failures) > 0 }

func (v *verdict) add(failures ...shuffle.Failure) {
	for _, f := range failures {
		f.Cause = f.Cause[:min(len(f.Cause), maxCause)]
		if _, final, ok := partial.Parse(path.Base(f.Path)); ok {
			f.Path = path.Join(path.Dir(f.Path), final)
		}
		same := func(old shuffle.Failure) bool { return old.Path == f.Path && (f.Path != "" || old.Cause == f.Cause) }
		switch {
		case slices.ContainsFunc(v.Failures, same):
		case len(v.Failures) == maxFailures:
			v.More = true
		default:
			v.Failures = append(v.Failures, f)
		}
	}
}

func (v *verdict) addError(node int, err error) {
	if err != nil && !v.explained(err.Error()) {
		v.add(shuffle.Failure{Node: node, Cause: err.Error()})
	}
}

// addRecords names the files whose homes can no longer speak for them.
func (v *verdict) addRecords(records []state.Record) {
	for _, r := range records {
		if r.Kind >= state.InFlight {
			v.add(shuffle.Failure{Path: r.Path, Node: r.Node, Cause: cmp.Or(r.Cause, "it was in flight when a daemon died")})
		}
	}
}

func (v *verdict) merge(o verdict) {
	v.add(o.Failures...)
	v.More = v.More || o.More
	if len(o.Dead) > 0 {
		v.Dead = slices.Compact(slices.Sorted(slices.Values(slices.Concat(v.Dead, o.Dead))))
	}
}

func (v *verdict) String() string {
	var b strings.Builder
	if len(v.Dead) > 0 {
		fmt.Fprintf(&b, "\n  %s died or could not be reached", nodeList(v.Dead))
	}
	for _, f := range v.Failures {
		if f.Path != "" {
			fmt.Fprintf(&b, "\n  %s: %s (node %d)", Printable(f.Path), Printable(f.Cause), f.Node)
		} else if !v.explained(f.Cause) {
			fmt.Fprintf(&b, "\n  node %d: %s", f.Node, Printable(f.Cause))
		}
	}
	if v.More {
		b.WriteString("\n  and more")
	}
	return b.String()
}

// explained reports a node's error that only repeats a file's.
func (v *verdict) explained(cause string) bool {
	return slices.ContainsFunc(v.Failures, func(f shuffle.Failure) bool { return f.Path != "" && strings.Contains(cause, f.Cause) })
}

// err is the verdict as the last word of a command.
func (v *verdict) err() error {
	if !v.bad() {
		return nil
	}
	return exit.Errorf(exit.Data, "not all of the job's data is stored:%s\nRun `lexfs check` on the backing directory to see which files can be used.", v)
}

// Printable keeps a file's name from passing for a line of its own, or for a terminal's escape.
func Printable(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return strconv.Quote(text)
	}
	return text
}
