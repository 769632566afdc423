package daemon

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/state"
)

// These keep the problems within one message.
const (
	maxFailures = 100
	maxCause    = 2000
)

// problems is what has gone wrong in a job. The zero value says that nothing has.
type problems struct {
	Dead     []int              // ascending
	Failures []counters.Failure // one for each file; one without a path is a node's own
	More     bool               // there were too many failures to list
}

func (v *problems) bad() bool { return len(v.Dead)+len(v.Failures) > 0 }

func (v *problems) add(failures ...counters.Failure) {
	for _, f := range failures {
		f.Cause = f.Cause[:min(len(f.Cause), maxCause)]
		if _, final, ok := partial.Parse(path.Base(f.Path)); ok {
			f.Path = path.Join(path.Dir(f.Path), final)
		}
		same := func(old counters.Failure) bool { return old.Path == f.Path && (f.Path != "" || old.Cause == f.Cause) }
		switch {
		case slices.ContainsFunc(v.Failures, same):
		case len(v.Failures) == maxFailures:
			v.More = true
		default:
			v.Failures = append(v.Failures, f)
		}
	}
}

func (v *problems) addError(node int, err error) {
	if err != nil && !v.explained(err.Error()) {
		v.add(counters.Failure{Node: node, Cause: err.Error()})
	}
}

// addRecords adds the files in flight in the journals of homes that have died.
func (v *problems) addRecords(records []state.Record) {
	for _, r := range records {
		if r.Kind >= state.InFlight {
			v.add(counters.Failure{Path: r.Path, Node: r.Node, Cause: cmp.Or(r.Cause, "it was in flight when a daemon died")})
		}
	}
}

func (v *problems) merge(o problems) {
	v.add(o.Failures...)
	v.More = v.More || o.More
	if len(o.Dead) > 0 {
		v.Dead = slices.Compact(slices.Sorted(slices.Values(slices.Concat(v.Dead, o.Dead))))
	}
}

func (v *problems) String() string {
	var b strings.Builder
	if len(v.Dead) > 0 {
		fmt.Fprintf(&b, "\n  %s died or could not be reached", report.NodeList(v.Dead))
	}
	for _, f := range v.Failures {
		if f.Path != "" {
			fmt.Fprintf(&b, "\n  %s: %s (node %d)", printable.Name(f.Path), printable.Name(f.Cause), f.Node)
		} else if !v.explained(f.Cause) {
			fmt.Fprintf(&b, "\n  node %d: %s", f.Node, printable.Name(f.Cause))
		}
	}
	if v.More {
		b.WriteString("\n  and more")
	}
	return b.String()
}

// explained reports a node's error that only repeats a file's.
func (v *problems) explained(cause string) bool {
	return slices.ContainsFunc(v.Failures, func(f counters.Failure) bool { return f.Path != "" && strings.Contains(cause, f.Cause) })
}

// err is the error with which a command ends, or nil.
func (v *problems) err() error {
	if !v.bad() {
		return nil
	}
	return exit.Errorf(exit.Data, "not all of the job's data is stored:%s\nRun `lexfs check` on the backing directory to see which files can be used.", v)
}
