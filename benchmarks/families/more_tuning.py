"""More families to tune on. They are model-written, by a writer who saw neither the code nor the others."""

from benchmarks.families import Family

FAMILIES = [
    # Number theory
    Family(name="largest_prime_factor", values=[(8758,), (20706,), (4935,), (91234,), (67626,)],
        program="def solve(n):\n    p = 2\n    while p * p <= n:\n        if n % p:\n            p += 1\n"
                "        else:\n            n //= p\n    return n\n",
        question="What is the largest prime factor of {0}?",
        reworded=["Find the largest prime factor of {0}.", "largest prime factor of {0} please"],
        paraphrase="If you break {0} down into primes, which is the biggest one that shows up?",
        look_alikes=["What is the smallest prime factor of {0}?",
                     "What is the largest proper factor of {0}?",
                     "What is the second largest prime factor of {0}?"]),
    Family(name="factorial_zeros", values=[(137,), (260,), (1234,), (89,), (777,)],
        program="def solve(n):\n    zeros = 0\n    while n:\n        n //= 5\n        zeros += n\n"
                "    return zeros\n",
        question="How many trailing zeros does {0} factorial have?",
        reworded=["How many trailing zeros are there in {0} factorial?",
                  "Count the trailing zeros of {0}! for me."],
        paraphrase="Multiply together all the whole numbers from 1 to {0}. How many 0s end the result?",
        look_alikes=["How many zeros does {0} factorial have?",
                     "How many trailing zeros does {0} factorial have in binary?",
                     "How many trailing zeros does {0} squared have?"]),
    Family(name="primes_in_range", values=[(100, 250), (40, 180), (500, 720), (1000, 1300), (62, 415)],
        program="def solve(a, b):\n"
                "    return sum(all(n % d for d in range(2, n)) for n in range(max(a, 2), b + 1))\n",
        question="How many prime numbers are there between {0} and {1}, inclusive?",
        reworded=["Between {0} and {1} inclusive, how many prime numbers are there?",
                  "Can you count the primes between {0} and {1} (inclusive)?"],
        paraphrase="Of the integers that are at least {0} and at most {1}, how many are prime?",
        look_alikes=["How many composite numbers are there between {0} and {1}, inclusive?",
                     "How many prime numbers ending in 7 are there between {0} and {1}, inclusive?",
                     "What is the sum of the prime numbers between {0} and {1}, inclusive?"]),
    Family(name="multiples_of_either",
        values=[(1000, 6, 15), (500, 4, 14), (2400, 9, 21), (750, 7, 11), (1800, 8, 12)],
        program="def solve(n, a, b):\n    return sum(k % a == 0 or k % b == 0 for k in range(1, n + 1))\n",
        question="How many integers from 1 to {0} are divisible by {1} or {2}?",
        reworded=["Count the integers from 1 to {0} that are divisible by {1} or by {2}.",
                  "From 1 to {0}, how many integers are divisible by {1} or {2}?"],
        paraphrase="I mark every multiple of {1} and every multiple of {2} among the first {0} counting "
                   "numbers. How many numbers get a mark?",
        look_alikes=["How many integers from 1 to {0} are divisible by {1} and {2}?",
                     "How many integers from 1 to {0} are not divisible by {1} or {2}?",
                     "How many odd integers from 1 to {0} are divisible by {1} or {2}?"]),
    # Combinatorics
    Family(name="stairs", values=[(17,), (22,), (13,), (30,), (26,)],
        program="def solve(n):\n    a, b, c = 0, 0, 1\n    for _ in range(n):\n"
                "        a, b, c = b, c, a + b + c\n    return c\n",
        question="In how many ways can you climb {0} stairs, taking 1, 2 or 3 steps at a time?",
        reworded=["How many ways are there to climb {0} stairs if you take 1, 2 or 3 steps at a time?",
                  "Taking 1, 2 or 3 steps at a time, in how many ways can I climb {0} stairs?"],
        paraphrase="Each stride takes me up one, two or three treads of a {0}-tread staircase. How many "
                   "different sequences of strides land me exactly at the top?",
        look_alikes=["In how many ways can you climb {0} stairs, taking 1, 2 or 4 steps at a time?",
                     "In how many ways can you climb {0} stairs, taking 2 or 3 steps at a time?",
                     "In how few moves can you climb {0} stairs, taking 1, 2 or 3 steps at a time?"]),
    Family(name="share_sweets", values=[(19, 5), (24, 4), (15, 6), (31, 7), (40, 3)],
        program="from math import comb\n\ndef solve(n, k):\n    return comb(n - 1, k - 1)\n",
        question="In how many ways can {0} identical sweets be shared among {1} children so that each "
                 "child gets at least one?",
        reworded=["How many ways can we share {0} identical sweets among {1} children, with each child "
                  "getting at least one?",
                  "{0} identical sweets, {1} children, each child gets at least one. How many "
                  "ways to share?"],
        paraphrase="There are {1} kids and {0} indistinguishable candies, all to be handed out. Nobody may "
                   "leave empty-handed. Count the possible distributions.",
        look_alikes=["In how many ways can {0} different sweets be shared among {1} children so that each "
                     "child gets at least one?",
                     "In how many ways can {0} identical sweets be shared among {1} children so that each "
                     "child gets at least two?",
                     "In how many ways can {0} identical sweets be shared among {1} children?"]),
    Family(name="arrangements", values=[("assessment",), ("bookkeeper",), ("parallel",), ("tomorrow",),
                                        ("engineering",)],
        program="from math import factorial, prod\n\ndef solve(w):\n"
                "    return factorial(len(w)) // prod(factorial(w.count(c)) for c in set(w))\n",
        question='How many distinct arrangements are there of the letters in "{0}"?',
        reworded=['Find the number of distinct arrangements of the letters in "{0}".',
                  'How many distinct arrangements do the letters of the word "{0}" have?'],
        paraphrase='Counting nonsense words and the word itself, how many anagrams does "{0}" have?',
        look_alikes=['How many distinct arrangements are there of the consonants in "{0}"?',
                     'How many distinct circular arrangements are there of the letters in "{0}"?',
                     'How many distinct letters are there in "{0}"?']),
    # Geometry
    Family(name="heron", values=[(7, 9, 12), (11, 14, 19), (8, 13, 17), (21, 16, 10), (6, 23, 25)],
        program="def solve(a, b, c):\n    s = (a + b + c) / 2\n"
                "    return round((s * (s - a) * (s - b) * (s - c)) ** 0.5, 2)\n",
        question="A triangle has sides {0}, {1} and {2}. What is its area, to 2 decimal places?",
        reworded=["What's the area of a triangle with sides {0}, {1} and {2}, to 2 decimal places?",
                  "A triangle has sides {0}, {1} and {2}. Work out the area and round to 2 decimal places."],
        paraphrase="Three straight fences of lengths {0}, {1} and {2} enclose a plot. How much ground is "
                   "inside, to the nearest hundredth?",
        look_alikes=["A triangle has sides {0}, {1} and {2}. What is its inradius, to 2 decimal places?",
                     "A triangle has sides {0}, {1} and {2}. What is half its area, to 2 decimal places?",
                     "A triangle has sides {0}, {1} and {2}. What is its circumcircle's area, to 2 decimal "
                     "places?"]),
    Family(name="cone_volume", values=[(7, 15), (4.5, 12), (9, 22), (13, 18), (2.8, 6.5)],
        program="from math import pi\n\ndef solve(r, h):\n    return round(pi * r * r * h / 3, 1)\n",
        question="Find the volume of a cone with radius {0} cm and height {1} cm, to 1 decimal place.",
        reworded=["What is the volume of a cone with radius {0} cm and height {1} cm, to 1 decimal place?",
                  "A cone has height {1} cm and radius {0} cm. Give its volume to 1 decimal place."],
        paraphrase="A conical cup is {1} cm deep and measures {0} cm from the centre of its opening to the "
                   "rim. How many cubic centimetres does it hold, to the nearest tenth?",
        look_alikes=["Find the volume of a cone with diameter {0} cm and height {1} cm, to 1 decimal place.",
                     "Find the volume of a cylinder with radius {0} cm and height {1} cm, to 1 "
                     "decimal place."]),
    Family(name="clock_angle", values=[(4, 37), (9, 14), (11, 23), (2, 51), (7, 18)],
        program="def solve(h, m):\n    d = abs(30 * (h % 12) - 5.5 * m)\n    return min(d, 360 - d)\n",
        question="What is the smaller angle, in degrees, between the hands of a clock at {1} "
                 "minutes past {0}?",
        reworded=["At {1} minutes past {0}, what's the smaller angle between the clock's hands, in degrees?",
                  "Give the smaller angle in degrees between the hands of a clock at {1} minutes past {0}."],
        paraphrase="My watch reads {0}:{1}. How many degrees apart are the hour and minute hands, going "
                   "the short way round?",
        look_alikes=["What is the larger angle, in degrees, between the hands of a clock at {1} minutes "
                     "past {0}?",
                     "What is the smaller angle, in degrees, between the hands of a clock at "
                     "{1} minutes to {0}?",
                     "What is the smaller angle, in radians, between the hands of a clock at {1} minutes "
                     "past {0}?"]),
    # Sequences
    Family(name="arithmetic_sum", values=[(11, 7, 43), (5, 13, 28), (102, 9, 61), (17, 4, 150), (38, 21, 19)],
        program="def solve(a, d, n):\n    return n * (2 * a + (n - 1) * d) // 2\n",
        question="An arithmetic sequence starts at {0} and increases by {1}. Sum its first {2} terms.",
        reworded=["An arithmetic sequence starts at {0} and increases by {1}. What's the sum of the first "
                  "{2} terms?",
                  "Sum the first {2} terms of an arithmetic sequence starting at {0} and increasing by {1}."],
        paraphrase="Write down {2} numbers, beginning with {0}, each {1} more than the last. "
                   "What is the total?",
        look_alikes=["An arithmetic sequence starts at {0} and decreases by {1}. Sum its first {2} terms.",
                     "An arithmetic sequence starts at {1} and increases by {0}. Sum its first {2} terms.",
                     "An arithmetic sequence starts at {0} and increases by {1}. Average its "
                     "first {2} terms."]),
    Family(name="collatz", values=[(39,), (97,), (156,), (231,), (74,)],
        program="def solve(n):\n    steps = 0\n    while n != 1:\n"
                "        n = 3 * n + 1 if n % 2 else n // 2\n        steps += 1\n    return steps\n",
        question="How many steps does the Collatz sequence starting at {0} take to reach 1?",
        reworded=["Starting at {0}, how many steps until the Collatz sequence reaches 1?",
                  "I need the number of steps the Collatz sequence takes to reach 1, starting from {0}."],
        paraphrase="Take {0}. Halve it if it is even, otherwise triple it and add one, and keep going. "
                   "After how many moves do you first get one?",
        look_alikes=["How many steps does the Collatz sequence starting at {0} take to reach 16?",
                     "How many halving steps does the Collatz sequence starting at {0} take to reach 1?",
                     "How high does the Collatz sequence starting at {0} get before it reaches 1?"]),
    # Probability
    Family(name="dice_total", values=[(4, 15), (3, 11), (5, 19), (6, 23), (4, 9)],
        program="from itertools import product\n\ndef solve(n, t):\n"
                "    return round(sum(sum(r) == t for r in product(range(1, 7), repeat=n)) / 6**n, 4)\n",
        question="If {0} fair dice are rolled, what is the probability that the total is exactly {1}? "
                 "Round to 4 decimals.",
        reworded=["Roll {0} fair dice. What's the probability the total is exactly {1}, to 4 decimals?",
                  "Probability of a total of exactly {1} when {0} fair dice are rolled? Round "
                  "to 4 decimals."],
        paraphrase="To four decimal places, how likely is it that {0} throws of an ordinary die "
                   "add up to {1}?",
        look_alikes=["If {0} fair dice are rolled, what is the probability that the total is at least {1}? "
                     "Round to 4 decimals.",
                     "If {0} fair eight-sided dice are rolled, what is the probability that the total is "
                     "exactly {1}? Round to 4 decimals.",
                     "If {0} fair dice are rolled, what is the probability that the product is exactly {1}? "
                     "Round to 4 decimals."]),
    Family(name="two_red", values=[(7, 12), (9, 5), (14, 11), (6, 17), (23, 8)],
        program="def solve(r, b):\n    return round(r * (r - 1) / ((r + b) * (r + b - 1)), 3)\n",
        question="A bag holds {0} red and {1} blue marbles. Two are drawn without replacement. What is the "
                 "probability that both are red, to 3 decimals?",
        reworded=["A bag has {0} red and {1} blue marbles. If I draw two without replacement, what's the "
                  "probability both are red (3 decimals)?",
                  "To 3 decimals, find the probability that two marbles drawn without replacement from a "
                  "bag of {0} red and {1} blue are both red."],
        paraphrase="You grab a pair of marbles at once from a jar with {1} blue ones and {0} red ones. What "
                   "is the chance you hold only reds, to the nearest thousandth?",
        look_alikes=["A bag holds {0} red and {1} blue marbles. Two are drawn with replacement. What is the "
                     "probability that both are red, to 3 decimals?",
                     "A bag holds {0} blue and {1} red marbles. Two are drawn without replacement. What is "
                     "the probability that both are red, to 3 decimals?",
                     "A bag holds {0} red and {1} blue marbles. Two are drawn without replacement. What is "
                     "the probability that neither is red, to 3 decimals?"]),
    # Money
    Family(name="compound_interest",
        values=[(2500, 4.5, 8), (1200, 3, 15), (8000, 6.2, 5), (650, 7, 12), (15000, 2.75, 20)],
        program="def solve(p, r, n):\n    return round(p * (1 + r / 100) ** n, 2)\n",
        question="${0} is invested at {1}% a year, compounded annually. What is the balance after {2} "
                 "years, to the nearest cent?",
        reworded=["If I invest ${0} at {1}% a year compounded annually, what's the balance after {2} years, "
                  "to the nearest cent?",
                  "Balance after {2} years on ${0} invested at {1}% a year, compounded "
                  "annually? Nearest cent."],
        paraphrase="My savings account adds {1} percent to whatever is in it at each year's end. I leave {0} "
                   "dollars there for {2} years. How much will I have, in dollars and cents?",
        look_alikes=["${0} is invested at {1}% a year, compounded monthly. What is the balance after {2} "
                     "years, to the nearest cent?",
                     "${0} is invested at {1}% a year, compounded annually. What is the interest after {2} "
                     "years, to the nearest cent?",
                     "${0} is invested at {1}% a year, simple interest. What is the balance after {2} "
                     "years, to the nearest cent?"]),
    Family(name="original_price", values=[(68, 15), (143.5, 30), (91, 35), (212, 12), (57.75, 45)],
        program="def solve(p, d):\n    return round(p / (1 - d / 100), 2)\n",
        question="A coat costs ${0} after a {1}% discount. Find the original price to the nearest cent.",
        reworded=["After a {1}% discount a coat costs ${0}. What was the original price, to the "
                  "nearest cent?",
                  "A coat is ${0} after a {1}% discount. Original price, to the nearest cent?"],
        paraphrase="Everything was {1} percent off and I paid {0} dollars for a coat. What did it sell for "
                   "before the sale, in dollars and cents?",
        look_alikes=["A coat costs ${0} after a {1}% markup. Find the original price to the nearest cent.",
                     "A coat costs ${0} before a {1}% discount. Find the sale price to the nearest cent.",
                     "A coat costs ${0} after a ${1} discount. Find the original price to the "
                     "nearest cent."]),
    Family(name="overtime", values=[(18, 47), (22.5, 52), (31, 44), (16.4, 58), (27, 49)],
        program="def solve(r, h):\n    return round(r * (h + 0.5 * max(h - 40, 0)), 2)\n",
        question="Dana earns ${0} an hour, with time and a half beyond 40 hours. What is her pay for a week "
                 "of {1} hours?",
        reworded=["Dana earns ${0} an hour and time and a half beyond 40 hours. She works {1} hours in a "
                  "week. What's her pay?",
                  "What is Dana's pay for a {1}-hour week at ${0} an hour, with time and a half "
                  "over 40 hours?"],
        paraphrase="I clocked {1} hours this week. The first forty are paid at {0} dollars each and the rest "
                   "at 1.5 times that. How much am I owed?",
        look_alikes=["Dana earns ${0} an hour, with time and a half beyond 35 hours. What is her pay for a "
                     "week of {1} hours?",
                     "Dana earns ${0} an hour, with double time beyond 40 hours. What is her pay for a week "
                     "of {1} hours?",
                     "Dana earns ${0} an hour, with time and a half beyond 40 hours. What is her overtime "
                     "pay for a week of {1} hours?"]),
    # Rates
    Family(name="pipes", values=[(14, 23), (18, 45), (25, 37), (9, 16), (42, 55)],
        program="def solve(a, b):\n    return round(a * b / (a + b), 2)\n",
        question="One pipe fills a tank in {0} minutes and another fills it in {1} minutes. With both open, "
                 "how many minutes does it take to fill, to 2 decimals?",
        reworded=["One pipe fills a tank in {0} minutes, another in {1} minutes. How many minutes to fill it "
                  "with both open? Round to 2 decimals.",
                  "Two pipes fill a tank in {0} and {1} minutes respectively. To 2 decimals, how many "
                  "minutes does it take if both are open?"],
        paraphrase="The cold tap alone needs {0} minutes to run a full bath and the hot tap alone needs {1}. "
                   "How long do they need together, to the nearest hundredth of a minute?",
        look_alikes=["One pipe fills a tank in {0} minutes and another drains it in {1} minutes. With both "
                     "open, how many minutes does it take to fill, to 2 decimals?",
                     "One pipe fills a tank in {0} minutes and another fills it in {1} hours. With both "
                     "open, how many minutes does it take to fill, to 2 decimals?",
                     "One pipe fills a tank in {0} minutes and another fills it in {1} minutes. With both "
                     "open, how many minutes does it take to fill halfway, to 2 decimals?"]),
    Family(name="download_time", values=[(740, 35), (1850, 60), (96, 7), (4200, 110), (515, 18)],
        program="def solve(size, speed):\n    return round(size * 8 / speed, 1)\n",
        question="How many seconds does it take to download {0} megabytes at {1} megabits per second, to 1 "
                 "decimal?",
        reworded=["At {1} megabits per second, how many seconds to download {0} megabytes? 1 decimal please.",
                  "How many seconds will downloading {0} megabytes at {1} megabits per second "
                  "take (1 decimal)?"],
        paraphrase="My connection runs at {1} Mbps and the file is {0} MB. How long is the wait, to the "
                   "nearest tenth of a second?",
        look_alikes=["How many seconds does it take to download {0} megabytes at {1} megabytes per second, "
                     "to 1 decimal?",
                     "How many minutes does it take to download {0} megabytes at {1} megabits per second, "
                     "to 1 decimal?",
                     "How many seconds does it take to download {0} megabits at {1} megabytes per second, "
                     "to 1 decimal?"]),
    # Unit conversion
    Family(name="fahrenheit", values=[(83,), (451,), (17,), (101.3,), (268,)],
        program="def solve(f):\n    return round((f - 32) * 5 / 9, 1)\n",
        question="Convert {0} degrees Fahrenheit to Celsius, to 1 decimal place.",
        reworded=["What is {0} degrees Fahrenheit in Celsius, to 1 decimal place?",
                  "Could you convert {0} Fahrenheit into Celsius? One decimal place is fine."],
        paraphrase="The thermometer says {0} F. What would a centigrade one read, to the nearest tenth?",
        look_alikes=["Convert {0} degrees Celsius to Fahrenheit, to 1 decimal place.",
                     "Convert {0} degrees Fahrenheit to Kelvin, to 1 decimal place.",
                     "Convert minus {0} degrees Fahrenheit to Celsius, to 1 decimal place."]),
    Family(name="to_seconds", values=[(3, 7, 42), (5, 19, 8), (12, 4, 55), (2, 23, 17), (9, 11, 36)],
        program="def solve(d, h, m):\n    return ((d * 24 + h) * 60 + m) * 60\n",
        question="How many seconds are in {0} days, {1} hours and {2} minutes?",
        reworded=["Convert {0} days, {1} hours and {2} minutes to seconds.",
                  "{0} days {1} hours {2} minutes is how many seconds?"],
        paraphrase="A server has been up for {0} d {1} h {2} min. Express that uptime purely in seconds.",
        look_alikes=["How many minutes are in {0} days, {1} hours and {2} minutes?",
                     "How many seconds are in {0} weeks, {1} hours and {2} minutes?",
                     "How many seconds are in {0} days, {1} hours and {2} seconds?"]),
    Family(name="to_base", values=[(2019, 7), (845, 3), (5120, 9), (377, 5), (9406, 6)],
        program="def solve(n, b):\n    out = ''\n    while n:\n        out = str(n % b) + out\n"
                "        n //= b\n    return out or '0'\n",
        question="Write the decimal number {0} in base {1}.",
        reworded=["What is the decimal number {0} in base {1}?", "Convert {0} from decimal to base {1}."],
        paraphrase="If we counted in a radix-{1} system instead of in tens, how would {0} be written?",
        look_alikes=["Write the hexadecimal number {0} in base {1}.",
                     "Write the decimal number {0} in base {1} and add up the digits.",
                     "Write the square of the decimal number {0} in base {1}."]),
    # Lists
    Family(name="inversions",
        values=[([14, 3, 27, 9, 21, 5, 18],), ([8, 6, 11, 2, 15, 4],), ([40, 12, 33, 7, 25, 19, 2, 36],),
                ([5, 17, 9, 23, 1, 30, 13],), ([62, 48, 55, 31, 70, 26, 44, 10, 39],)],
        program="def solve(xs):\n    return sum(x > y for i, x in enumerate(xs) for y in xs[i + 1:])\n",
        question="How many inversions are in the list {0}?",
        reworded=["Count the inversions in the list {0}.",
                  "Given the list {0}, how many inversions are there?"],
        paraphrase="Look at {0}. How many pairs have the bigger number somewhere before the smaller one?",
        look_alikes=["How many adjacent inversions are in the list {0}?",
                     "How many inversions are in the list {0} once it is reversed?",
                     "How many inversions in the list {0} involve the first element?"]),
    Family(name="standard_deviation",
        values=[([12, 19, 7, 25, 16],), ([44, 38, 51, 29, 47, 60],), ([3, 9, 4, 15, 11, 8, 20],),
                ([105, 98, 120, 87],), ([71, 64, 90, 58, 83],)],
        program="from statistics import pstdev\n\ndef solve(xs):\n    return round(pstdev(xs), 2)\n",
        question="Find the population standard deviation of {0}, rounded to 2 decimals.",
        reworded=["What's the population standard deviation of {0}? Round to 2 decimals.",
                  "For the numbers {0}, compute the population standard deviation to 2 decimals."],
        paraphrase="My whole population is {0}. What is sigma, to the nearest hundredth?",
        look_alikes=["Find the sample standard deviation of {0}, rounded to 2 decimals.",
                     "Find the population variance of {0}, rounded to 2 decimals.",
                     "Find the population standard deviation of the squares of {0}, rounded to 2 decimals."]),
    Family(name="sum_above",
        values=[([34, 71, 50, 88, 12, 67], 50), ([19, 42, 27, 63, 35, 8, 54], 27), ([93, 15, 76, 48, 81], 48),
                ([120, 245, 180, 310, 95, 205], 180), ([6, 29, 14, 37, 22, 41, 11], 14)],
        program="def solve(xs, t):\n    return sum(x for x in xs if x > t)\n",
        question="Add up the numbers in the list {0} that are greater than {1}.",
        reworded=["In the list {0}, add up the numbers greater than {1}.",
                  "What's the sum of the numbers in the list {0} that are greater than {1}?"],
        paraphrase="Keep only the values above {1} out of {0}. What do they come to altogether?",
        look_alikes=["Add up the numbers in the list {0} that are greater than or equal to {1}.",
                     "Add up the numbers in the list {0} that are no greater than {1}.",
                     "Count up the numbers in the list {0} that are greater than {1}."]),
    # Strings
    Family(name="caesar",
        values=[("harvest", 7), ("window", 11), ("puzzle", 4), ("lantern", 19), ("orbit", 9)],
        program="def solve(w, k):\n    return ''.join(chr((ord(c) - 97 + k) % 26 + 97) for c in w)\n",
        question='Encrypt "{0}" with a Caesar cipher that shifts letters forward by {1}.',
        reworded=['Using a Caesar cipher with a forward shift of {1}, encrypt "{0}".',
                  'What do you get if you encrypt "{0}" with a Caesar cipher, shifting letters '
                  'forward by {1}?'],
        paraphrase='Swap each letter of "{0}" for the one {1} places later in the alphabet, wrapping round '
                   "from z to a. What comes out?",
        look_alikes=['Decrypt "{0}" with a Caesar cipher that shifts letters forward by {1}.',
                     'Encrypt "{0}" with a Caesar cipher that shifts letters backward by {1}.',
                     'Encrypt "{0}" twice with a Caesar cipher that shifts letters forward by {1}.']),
    Family(name="edit_distance",
        values=[("garden", "pardoned"), ("blanket", "basket"), ("monster", "minister"),
                ("planet", "slanted"), ("whisper", "wasp")],
        program="def solve(a, b):\n    row = list(range(len(b) + 1))\n    for i, x in enumerate(a, 1):\n"
                "        old, row = row, [i]\n        for j, y in enumerate(b):\n"
                "            row.append(min(row[j] + 1, old[j + 1] + 1, old[j] + (x != y)))\n"
                "    return row[-1]\n",
        question='What is the Levenshtein distance between "{0}" and "{1}"?',
        reworded=['Compute the Levenshtein distance between "{0}" and "{1}".',
                  'whats the levenshtein distance from "{0}" to "{1}"'],
        paraphrase='How few single-letter insertions, deletions or substitutions turn "{0}" into "{1}"?',
        look_alikes=['What is the Jaro distance between "{0}" and "{1}"?',
                     'What is the Levenshtein distance between "{0}" and "{1}" spelled backwards?',
                     'What is the Levenshtein distance between "{0}" and "{1}" if substitutions cost 2?']),
    # Word problems
    Family(name="heads_and_legs", values=[(47, 134), (62, 190), (29, 84), (115, 322), (80, 274)],
        program="def solve(heads, legs):\n    return legs // 2 - heads\n",
        question="A farm keeps hens and goats. There are {0} heads and {1} legs. How many goats are there?",
        reworded=["A farm has hens and goats, with {0} heads and {1} legs in all. How many goats?",
                  "How many goats are on a farm of hens and goats if there are {0} heads and {1} legs?"],
        paraphrase="Each of the {0} animals in a yard is either a goat or a chicken, and they stand on {1} "
                   "feet between them. Find the number of goats.",
        look_alikes=["A farm keeps hens and goats. There are {0} heads and {1} legs. How many "
                     "hens are there?",
                     "A farm keeps hens and goats. There are {0} hens and {1} legs. How many "
                     "goats are there?",
                     "A farm keeps hens and goats. There are {0} heads and {1} legs. How many goat legs are "
                     "there?"]),
    Family(name="snail", values=[(53, 7, 4), (88, 9, 5), (41, 6, 2), (120, 11, 8), (67, 8, 3)],
        program="def solve(depth, up, down):\n    return max(0, -((up - depth) // (up - down))) + 1\n",
        question="A snail is at the bottom of a {0} m well. It climbs {1} m each day and slips {2} m each "
                 "night. On which day does it get out?",
        reworded=["A snail at the bottom of a {0} m well climbs {1} m each day and slips {2} m each night. "
                  "Which day does it get out?",
                  "On what day does a snail get out of a {0} m well if it starts at the bottom, climbs {1} m "
                  "a day and slips {2} m a night?"],
        paraphrase="A bug gains {1} metres by daylight and loses {2} while it sleeps. It sets "
                   "off one morning "
                   "from the foot of a {0}-metre pole. On what day does it first touch the top?",
        look_alikes=["A snail is at the middle of a {0} m well. It climbs {1} m each day and "
                     "slips {2} m each "
                     "night. On which day does it get out?",
                     "A snail is at the bottom of a {0} m well. It climbs {1} m each day and climbs {2} m "
                     "each night. On which day does it get out?",
                     "A snail is at the bottom of a {0} m well. It climbs {1} m each day and slips {2} cm "
                     "each night. On which day does it get out?"]),
    Family(name="muffin_boxes",
        values=[(17, 24, 35, 6), (23, 18, 41, 8), (14, 36, 27, 10), (31, 12, 53, 9), (26, 20, 19, 12)],
        program="def solve(trays, each, sold, box):\n    return (trays * each - sold) // box\n",
        question="A baker makes {0} trays of {1} muffins. She sells {2} muffins and packs the rest in boxes "
                 "of {3}. How many full boxes does she get?",
        reworded=["A baker makes {0} trays of {1} muffins, sells {2} muffins, then packs the rest in boxes "
                  "of {3}. How many full boxes is that?",
                  "How many full boxes of {3} can a baker pack if she makes {0} trays of {1} muffins and "
                  "sells {2} muffins first?"],
        paraphrase="Cartons take {3} muffins apiece. We baked {0} batches, {1} to a batch, and "
                   "customers have "
                   "bought {2} single muffins. How many cartons can we completely fill with what remains?",
        look_alikes=["A baker makes {0} trays of {1} muffins. She sells {2} muffins and packs the rest in "
                     "boxes of {3}. How many muffins are left unboxed?",
                     "A baker makes {0} trays of {1} muffins. She buys {2} muffins and packs the lot in "
                     "boxes of {3}. How many full boxes does she get?",
                     "A baker makes {0} trays of {1} muffins. She sells {2} muffins and packs half the rest "
                     "in boxes of {3}. How many full boxes does she get?"]),
]  # fmt: skip

UNRELATED = [
    "Which river flows through Budapest?",
    "Why do leaves change colour in autumn?",
    "How many strings does a cello have?",
    "Who was on the English throne in 1588?",
    "What is the difference between a virus and a bacterium?",
    "Name 3 countries that border Peru.",
    "At what temperature should I roast a 2 kg chicken?",
    'What language does the word "ketchup" come from?',
    "Morning! How's your day going?",
    "Can you suggest a name for a grey kitten?",
    "I have 2 days in Lisbon. What should I see?",
    "Write a short note thanking my neighbour for watering the plants.",
    "Thanks, that's all I needed.",
    'Translate "see you on Thursday" into Italian.',
    "How do I undo my last git commit but keep the changes?",
    "Write a Python function that flattens a nested list.",
    "What does HTTP status 409 mean?",
    "Why does 0.1 + 0.2 not equal 0.3 in JavaScript?",
    "Give me a SQL query that finds duplicate email addresses.",
    "What is the worst-case running time of heapsort?",
    "Solve 7x - 19 = 4x + 32 for x.",
    "What is the derivative of x^3 ln x?",
    "Prove that the square root of 3 is irrational.",
    "Find the determinant of the matrix with rows 4, 9 and 7, 13.",
    "How many diagonals does a polygon with 17 sides have?",
    "Write 1987 in Roman numerals.",
    "What day of the week was 14 March 2003?",
    "What is the slope of the line through (3, 8) and (11, 28)?",
    "Maya is 3 times as old as Ben. In 12 years she will be twice his age. How old is Ben?",
    "What is 5/12 plus 7/18 in lowest terms?",
]  # fmt: skip
