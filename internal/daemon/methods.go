package daemon

import (
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/wire"
)

type none = wire.None

var (
	methodHello        = wire.NewMethod[none, hello]("job.hello")
	methodJoin         = wire.NewMethod[joinRequest, map[int]string]("job.join")
	methodArrive       = wire.NewMethod[barrierRequest, barrierReply]("job.arrive")
	methodRemind       = wire.NewMethod[round, none]("job.remind")
	methodStatus       = wire.NewMethod[none, report.Node]("job.status")
	methodFailures     = wire.NewMethod[none, problems]("job.failures")
	methodFailed       = wire.NewMethod[none, none]("job.failed")
	methodProblem      = wire.NewMethod[report.Problem, none]("job.problem")
	methodAwaitFailure = wire.NewMethod[none, bool]("job.awaitFailure")
	methodReady        = wire.NewMethod[none, Placement]("job.ready")
	methodSync         = wire.NewMethod[none, problems]("job.sync")
	methodSignal       = wire.NewMethod[none, none]("job.signal")
	methodEnded        = wire.NewMethod[none, bool]("job.ended")
	methodForgive      = wire.NewMethod[none, none]("job.forgive")
	methodLeave        = wire.NewMethod[none, leaveReply]("job.leave")
	methodExit         = wire.NewMethod[none, none]("job.exit")
)
