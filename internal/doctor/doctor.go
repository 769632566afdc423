// Package doctor finds out whether lexfs can run here, and says what to do where it cannot.
package doctor

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/mountctl"
)

// Level is how much a finding matters.
type Level string

// The levels. Only a failure keeps lexfs from running.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Failure Level = "failure"
)

// Finding is the result of one check. Every warning and failure has advice.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Found  string `json:"found"`
	Advice string `json:"advice,omitempty"`
}

// Options are the settings that the job will have.
type Options struct {
	mountctl.Plan // its Backing is an existing directory, or a dead daemon's mount
	Daemon        daemon.Config
	MPI           bool
	MPICC         string
}

// exam is what the checks learn for the later ones.
type exam struct {
	Options
	report     func(Finding)
	check      string
	failed     bool
	launcher   *site.Launcher // nil if the job is this machine
	readOnly   bool
	noLauncher bool // the scheduler's launcher cannot be used
}

// Run reports each finding as it is made, and returns whether lexfs can run.
func Run(ctx context.Context, o Options, report func(Finding)) bool {
	e := &exam{Options: o, report: report}
	for _, c := range []struct {
		name string
		run  func(context.Context)
	}{
		{"FUSE", e.fuse},
		{"kernel", e.kernel},
		{"launcher", e.scheduler},
		{"Slurm", e.slurm},
		{"backing", e.backing},
		{"mount point", e.mountpoint},
		{"striping", e.striping},
		{"network", e.network},
		{"memory", e.memory},
		{"interposer", e.interposer},
		{"trial mount", e.trial},
	} {
		e.check = c.name
		c.run(ctx)
	}
	return !e.failed
}

func (e *exam) ok(format string, args ...any) {
	e.report(Finding{Check: e.check, Level: OK, Found: fmt.Sprintf(format, args...)})
}

func (e *exam) warn(found, advice string) {
	e.report(Finding{Check: e.check, Level: Warning, Found: found, Advice: advice})
}

func (e *exam) fail(found, advice string) {
	e.failed = true
	e.report(Finding{Check: e.check, Level: Failure, Found: found, Advice: advice})
}

// several reports whether the job is known to span more than this machine.
func (e *exam) several() bool { return e.launcher != nil && e.launcher.Nodes != 1 }

// setting finds the value of key in lines of "key SEPARATOR value".
func setting(text, key, separator string) string {
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(line, separator); ok && strings.TrimSpace(name) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// contents is empty for a file that cannot be read.
func contents(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}
