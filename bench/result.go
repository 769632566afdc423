package bench

import (
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

// results is everything that one benchmark found.
type results struct {
	cluster.Setting
	BackingRate int64          `json:"simulated_backing_rate,omitempty"` // bytes in a second, for each node
	Repeat      int            `json:"repeat"`
	Scales      []*scaleResult `json:"scales"` // by ascending node count; one unless there was a scan
	Notes       []string       `json:"notes"`
}

// scaleResult is the result on one number of nodes.
type scaleResult struct {
	Nodes int `json:"nodes"`
	Ranks int `json:"ranks"`
	lattice.Shape
	Bytes int64        `json:"bytes"`
	Order []string     `json:"order"` // the ways as they were run
	Ways  []*wayResult `json:"ways"`
}

// wayResult holds the samples of one way. A way that failed has none.
type wayResult struct {
	Name     string `json:"name"`
	Verified bool   `json:"verified"`
	Skipped  string `json:"skipped,omitempty"` // why this machine cannot run it
	Error    string `json:"error,omitempty"`

	Write    samples `json:"durable_write,omitzero"`
	Held     samples `json:"held_up,omitzero"`
	ColdRead samples `json:"cold_read,omitzero"`
	WarmRead samples `json:"warm_read,omitzero"`
}

// samples is the samples of one timed step.
type samples struct {
	Seconds stats.Series `json:"seconds"`
	Rate    stats.Series `json:"mb_per_s"`
	CPU     stats.Series `json:"cpu_seconds_per_gb"`
}

func (m samples) taken() bool { return len(m.Seconds.Samples) > 0 }

// Failed reports whether any way met an error or a wrong byte.
func (r *results) Failed() bool { return len(r.failures()) > 0 }
