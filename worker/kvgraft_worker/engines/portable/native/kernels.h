/* All the CPU kernels, written once. Lanes and threads run across outputs, and never across one sum, so the
 * shape of a tile or a task cannot change a bit.
 *
 * The file that includes this one defines, for its instruction set:
 *   KERNELS                  the name of the table at the end
 *   LANES, lanes, words      a vector of float32, and of its bits
 *   TILE_VECTORS, TILE_ROWS  how many sums fit in its registers
 *   load_columns             reads 4 words from each of LANES rows, and gives a vector for each word
 *   and the operations that one_lane.h has
 */

#include "functions.h"
#include "wide_functions.h"

#include "tiles.h"

#include "few_rows.h"

#include "attention.h"
#include "elementwise.h"
#include "product.h"

const struct kernels KERNELS = {product, attention, map, sums};
