// Compiled once for each instruction set, with GRIDLSTM_ISA naming the namespace.
#include "attention.h"
#include "backward.h"
#include "forward.h"
#include "matmul.h"
#include "scan.h"

namespace gridlstm::GRIDLSTM_ISA {

template <template <typename> class Pass>
static void sweep(const Sweep& p, float* workspace, int threads) {
  if (p.alpha) {
    Pass<AttentionCell>(p, workspace).run(threads);
  } else {
    Pass<LstmCell>(p, workspace).run(threads);
  }
}

template <typename Pass>
static void scan(const Scan& p, float* workspace, int threads) {
  Pass(p, workspace).run(threads);
}

extern const Kernels kernels = {matmul_workspace,
                                matmul,
                                {sweep_workspace, sweep<Forward>, sweep<Backward>},
                                {scan_workspace, scan<ScanForward>, scan<ScanBackward>},
                                {attention_workspace, attention_forward, attention_backward}};

}  // namespace gridlstm::GRIDLSTM_ISA
