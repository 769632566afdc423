package bench

import (
	"github.com/lexfs/lexfs/internal/trial/lattice"
	"github.com/lexfs/lexfs/internal/trial/stage"
	"github.com/lexfs/lexfs/internal/trial/stats"
)

// Result is everything that one benchmark found.
type Result struct {
	stage.Setting
	Repeat int      `json:"repeat"`
	Scales []*Scale `json:"scales"` // by ascending node count; one unless there was a scan
	Notes  []string `json:"notes"`
}

// Scale is the result on one number of nodes.
type Scale struct {
	Nodes int `json:"nodes"`
	Ranks int `json:"ranks"`
	lattice.Shape
	Bytes int64      `json:"bytes"`
	Order []string   `json:"order"` // the ways as they were run
	Ways  []*Outcome `json:"ways"`
}

// Outcome holds the samples of one way. A way that failed has none.
type Outcome struct {
	Name     string `json:"name"`
	Verified bool   `json:"verified"`
	Skipped  string `json:"skipped,omitempty"` // why this machine cannot run it
	Error    string `json:"error,omitempty"`

	Write    Measure `json:"durable_write,omitzero"`
	Held     Measure `json:"held_up,omitzero"`
	ColdRead Measure `json:"cold_read,omitzero"`
	WarmRead Measure `json:"warm_read,omitzero"`
}

// Measure is the samples of one timed step.
type Measure struct {
	Seconds stats.Series `json:"seconds"`
	Rate    stats.Series `json:"mb_per_s"`
	CPU     stats.Series `json:"cpu_seconds_per_gb"`
}

func (m Measure) taken() bool { return len(m.Seconds.Samples) > 0 }

// Failed reports whether any way met an error or a wrong byte.
func (r *Result) Failed() bool { return len(r.failures()) > 0 }
