package checkpoint

import (
	"slices"
	"sync"

	"github.com/rs/zerolog"
)

// maxWarnings bounds those that are kept for the job's report. The log has the rest.
const maxWarnings = 100

// warnings is what this node's home has found odd.
type warnings struct {
	log zerolog.Logger

	mu   sync.Mutex
	kept []string
}

// Warn logs and keeps a text, unless it has it already.
func (w *warnings) Warn(text string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if slices.Contains(w.kept, text) {
		return
	}
	w.log.Warn().Msg(text)
	if len(w.kept) < maxWarnings {
		w.kept = append(w.kept, text)
	}
}

func (w *warnings) all() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.kept)
}
