package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lexfs/lexfs/internal/size"
)

// progressLine is one line, rewritten in place, that follows long work on a terminal.
type progressLine struct {
	out   io.Writer // nil when nobody is watching
	verb  string
	start time.Time

	mu    sync.Mutex
	drawn time.Time
}

func newProgressLine(cmd *cobra.Command, verb string) *progressLine {
	p := &progressLine{verb: verb, start: time.Now()}
	if f, ok := cmd.ErrOrStderr().(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		p.out = f
	}
	return p
}

func (p *progressLine) update(done, total int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.out == nil || time.Since(p.drawn) < 200*time.Millisecond {
		return
	}
	p.drawn = time.Now()
	rate := int64(float64(done) / max(p.drawn.Sub(p.start).Seconds(), 0.001))
	// The cursor goes back to the start, so that a log line takes this one's place.
	fmt.Fprintf(p.out, "\x1b[K%s %s of %s (%.0f%%), %s/s\r",
		p.verb, size.Format(done), size.Format(total), 100*float64(done)/float64(total), size.Format(rate))
}

func (p *progressLine) erase() {
	if !p.drawn.IsZero() {
		fmt.Fprint(p.out, "\x1b[K")
	}
}
