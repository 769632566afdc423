package report

import (
	"encoding/json"
	"io"
	"path"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/printable"
)

// A Problem is a log line of a warning or an error.
type Problem struct {
	Level, File, Mountpoint, Message, Error, Cause string
}

// WatchLog returns a log that writes JSON lines to out, and then hands each warning or error to found.
func WatchLog(log zerolog.Logger, out io.Writer, found func(Problem)) zerolog.Logger {
	return log.Output(zerolog.SyncWriter(watcher{printable.JSON(out), found}))
}

type watcher struct {
	out   io.Writer
	found func(Problem)
}

func (w watcher) Write(line []byte) (int, error) {
	n, err := w.out.Write(line)
	var p Problem
	if json.Unmarshal(line, &p) == nil && (p.Level == "warn" || p.Level == "error") {
		if _, final, ok := partial.Parse(path.Base(p.File)); ok {
			p.File = path.Join(path.Dir(p.File), final)
		}
		w.found(p)
	}
	return n, err
}

// String is the problem as one line for people, who read batch logs too.
func (p Problem) String() string {
	level := p.Level
	if level == "warn" {
		level = "warning"
	}
	parts := []string{"lexfs", level, p.Mountpoint, p.File, p.Message, p.Error, p.Cause}
	return printable.Line(strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ": "))
}

// MaxProblems bounds the lines of one job. Its last message and the JSON lines have the rest.
const MaxProblems = 100

// Problems tells a new problem from one that another rank or node has met already.
type Problems struct {
	mu      sync.Mutex
	lost    []string // files
	reasons []string
}

// Add reports whether p is new. Reasons that differ only in their numbers are the same, and a file is lost once.
func (s *Problems) Add(p Problem) bool {
	reason := strings.Map(func(r rune) rune {
		if unicode.IsDigit(r) {
			return -1
		}
		return r
	}, p.Message+p.Error+p.Cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.reasons) == MaxProblems || slices.ContainsFunc(s.reasons, func(old string) bool { return strings.Contains(old, reason) }) {
		return false
	}
	s.reasons = append(s.reasons, reason)
	if p.File == "" || p.Cause == "" {
		return true
	}
	known := slices.Contains(s.lost, p.File)
	s.lost = append(s.lost, p.File)
	return !known
}
