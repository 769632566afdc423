package checkpoint

import (
	"errors"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/wire"
)

var (
	// To the home of a rule. Each is the method of home.Home that has its name. Every rank makes the first seven,
	// so a node sends them together.
	methodLook          = wire.NewCombined[home.LookRequest, home.LookReply]("checkpoint.Look")
	methodRegister      = wire.NewCombined[home.RegisterRequest, home.RegisterReply]("checkpoint.Register")
	methodHandIn        = wire.NewCombined[home.HandInRequest, wire.None]("checkpoint.HandIn")
	methodRefuse        = wire.NewCombined[home.RefuseRequest, wire.None]("checkpoint.Refuse")
	methodRead          = wire.NewCombined[home.ReadRequest, wire.None]("checkpoint.Read")
	methodUnlink        = wire.NewCombined[home.Target, wire.None]("checkpoint.Unlink")
	methodMayUnlinkReal = wire.NewCombined[home.Target, wire.None]("checkpoint.MayUnlinkReal")
	methodHeader        = wire.NewMethod[home.HeaderRequest, wire.None]("checkpoint.Header")
	methodList          = wire.NewMethod[home.Target, home.ListReply]("checkpoint.List")
	methodUnlinkFile    = wire.NewMethod[home.Target, wire.None]("checkpoint.UnlinkFile")
	methodDeferred      = wire.NewMethod[home.Target, bool]("checkpoint.Deferred")
	methodAwaitFile     = wire.NewMethod[home.Target, wire.None]("checkpoint.AwaitFile")
	methodMoveFile      = wire.NewMethod[home.Target, wire.None]("checkpoint.MoveFile")
	methodForget        = wire.NewMethod[home.Target, wire.None]("checkpoint.Forget")
	// To every home.
	methodAwaitAll = wire.NewMethod[wire.None, wire.None]("checkpoint.AwaitAll")
	methodSync     = wire.NewMethod[wire.None, wire.None]("checkpoint.Sync")
	methodMoveDir  = wire.NewMethod[string, wire.None]("checkpoint.MoveDir")
	// To any node.
	methodCollect = wire.NewMethod[collectRequest, int64]("checkpoint.collect")
	methodRunning = wire.NewMethod[process.ID, bool]("checkpoint.running")
)

// A collectRequest asks a node for the highest offset that its handles have written, and perhaps to hand in.
type collectRequest struct {
	home.Target
	HandIn bool
}

func (m *Mount) serve() {
	e, h := m.config.Wire, m.home
	methodLook.Serve(e, func(_ int, r home.LookRequest, waiting func()) (home.LookReply, error) { return h.Look(r, waiting) })
	methodRegister.Serve(e, h.Register)
	methodHandIn.Serve(e, func(from int, r home.HandInRequest, waiting func()) (wire.None, error) {
		return wire.None{}, h.HandIn(from, r, waiting)
	})
	methodRefuse.Serve(e, func(_ int, r home.RefuseRequest, _ func()) (wire.None, error) { return wire.None{}, h.Refuse(r) })
	methodRead.Serve(e, func(_ int, r home.ReadRequest, _ func()) (wire.None, error) { return wire.None{}, h.Read(r) })
	methodUnlink.Serve(e, func(_ int, t home.Target, waiting func()) (wire.None, error) {
		return wire.None{}, h.Unlink(t, waiting)
	})
	methodMayUnlinkReal.Serve(e, func(_ int, t home.Target, waiting func()) (wire.None, error) {
		return wire.None{}, h.MayUnlinkReal(t, waiting)
	})
	methodHeader.Serve(e, command(h.Header))
	methodList.Serve(e, query(h.List))
	methodUnlinkFile.Serve(e, command(h.UnlinkFile))
	methodDeferred.Serve(e, query(h.Deferred))
	methodAwaitFile.Serve(e, command(h.AwaitFile))
	methodMoveFile.Serve(e, command(h.MoveFile))
	methodForget.Serve(e, command(h.Forget))
	methodAwaitAll.Serve(e, command(func(wire.None) error {
		h.AwaitAll()
		return nil
	}))
	methodSync.Serve(e, command(func(wire.None) error { return h.Sync() }))
	methodMoveDir.Serve(e, command(h.MoveDir))
	methodCollect.Serve(e, m.serveCollect)
	methodRunning.Serve(e, query(func(id process.ID) (bool, error) { return m.config.Processes.Running(id), nil }))
	e.OnDead(h.NodeDied)
}

// query makes a handler of a function that does not care which node asks.
func query[Req, Rep any](f func(Req) (Rep, error)) func(int, Req) (Rep, error) {
	return func(_ int, r Req) (Rep, error) { return f(r) }
}

// command is query for a function with no reply.
func command[Req any](f func(Req) error) func(int, Req) (wire.None, error) {
	return func(_ int, r Req) (wire.None, error) { return wire.None{}, f(r) }
}

// homeOf returns the home of a rule. All its checkpoints have the same, which can then keep an old one until a
// newer is published.
func (m *Mount) homeOf(rule int) int { return m.config.Wire.Home(m.arrays[rule].File.String(), 0) }

// callable is a method, combined or not.
type callable[Req, Rep any] interface {
	Call(*wire.Endpoint, int, Req) (Rep, error)
}

// askHome sends a request to the home of the checkpoint that it is about.
func askHome[Req interface{ About() home.Target }, Rep any](m *Mount, method callable[Req, Rep], r Req) (Rep, error) {
	return method.Call(m.config.Wire, m.homeOf(r.About().Key.Rule), r)
}

// tellHomes sends a request to each node that is the home of some rule.
func tellHomes[Req any](m *Mount, method wire.Method[Req, wire.None], r Req) error {
	var nodes []int
	for rule := range m.arrays {
		if node := m.homeOf(rule); !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	errs := make([]error, len(nodes))
	_ = inParallel(len(nodes), func(i int) error {
		_, errs[i] = method.Call(m.config.Wire, nodes[i], r)
		return nil
	})
	return errors.Join(errs...)
}

// job is how a home reaches the other nodes.
type job struct {
	*MountConfig
	*warnings
}

func (j job) Report(file string, cause error) { j.Node.Report(file, cause) }

func (j job) ReportIncomplete(file string, cause error) { j.Node.ReportIncomplete(file, cause) }

func (j job) Running(node int, id process.ID) bool {
	running, _ := methodRunning.Call(j.Wire, node, id) // a dead node's processes write no more
	return running
}
