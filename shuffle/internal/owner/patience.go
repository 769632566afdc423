package owner

import "time"

const (
	// The longest wait is the time to fill the budget at slowRate, within bounds. So waiting in vain
	// costs no more than moving the bytes that were waited for.
	slowRate    = 50e6 // bytes per second
	minPatience = 5 * time.Millisecond
	maxPatience = time.Second
	// forgetAfter this many longest waits without one in vain, patience is whole again.
	forgetAfter = 30
)

// patience is how long a caller waits for some extent to fill, before a partial one is flushed for it.
// Each wait in vain halves it, so ranks that run one after another soon stop paying; each wait that
// pays adds a little.
type patience struct {
	longest, now time.Duration
	inVain       time.Time
}

func timeToMove(bytes int64) time.Duration {
	return time.Duration(float64(bytes) / slowRate * float64(time.Second))
}

func newPatience(budget int64) patience {
	return patience{longest: min(max(timeToMove(budget), minPatience), maxPatience)}
}

func (p *patience) get() time.Duration {
	if time.Since(p.inVain) > forgetAfter*p.longest {
		p.now = p.longest
	}
	return p.now
}

func (p *patience) wasted() {
	if p.now, p.inVain = p.now/2, time.Now(); p.now < time.Millisecond {
		p.now = 0
	}
}

func (p *patience) paid(extent int64) { p.now = min(p.now+timeToMove(extent)/8, p.longest) }
